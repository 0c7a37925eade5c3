#pragma once

#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include "mbridge/abi.h"

namespace mbridge::sdk {

// One value of a config. The typed accessors throw, naming the setting, if it is absent or of another type.
class Setting {
 public:
  struct Absent {};
  struct Object {
    int64_t size;
  };
  using List = std::vector<Setting>;
  using Content = std::variant<Absent, std::nullptr_t, bool, int64_t, double, std::string, List, Object>;

  Setting() = default;
  Setting(int value) : content_(int64_t{value}) {}
  template <class T, class = std::enable_if_t<!std::is_same_v<T, Setting>>>
  Setting(T value) : content_(std::move(value)) {}

  Setting named(std::string name) && {
    name_ = std::move(name);
    return std::move(*this);
  }

  template <class T>
  const T* as() const {
    return std::get_if<T>(&content_);
  }
  bool absent() const { return as<Absent>() != nullptr; }
  bool given() const { return !absent() && as<std::nullptr_t>() == nullptr; }
  bool filled() const {
    return as<Object>() != nullptr ? as<Object>()->size > 0 : as<List>() != nullptr ? !list().empty() : given();
  }
  Setting otherwise(Setting fallback) const { return given() ? *this : std::move(fallback).named(name_); }
  Setting if_absent(Setting fallback) const { return absent() ? std::move(fallback).named(name_) : *this; }

  double real() const {
    if (!is_number()) wrong("a number");
    return as<double>() != nullptr ? *as<double>() : static_cast<double>(*as<int64_t>());
  }

  double finite() const {
    if (!std::isfinite(real())) wrong("a finite number");
    return real();
  }

  // Small enough that products of a few counts cannot overflow.
  int64_t count(int64_t least = 1, int64_t most = int64_t{1} << 28) const {
    if (!is_number() || real() != std::floor(real()) || real() < static_cast<double>(least) ||
        real() > static_cast<double>(most)) {
      wrong("a whole number from " + std::to_string(least) + " to " + std::to_string(most));
    }
    return static_cast<int64_t>(real());
  }

  // False unless given.
  bool flag() const {
    if (as<bool>() != nullptr) return *as<bool>();
    if (given() && !is_number()) wrong("true or false");
    return given() && real() != 0;
  }

  const std::string& text() const {
    if (as<std::string>() == nullptr) wrong("a string");
    return *as<std::string>();
  }

  const List& list() const {
    if (as<List>() == nullptr) wrong("a list");
    return *as<List>();
  }

  bool operator==(const Setting& other) const {
    return is_number() && other.is_number() ? real() == other.real() : show() == other.show();
  }

  std::string show() const {
    if (as<bool>() != nullptr) return flag() ? "true" : "false";
    if (as<std::string>() != nullptr) return '"' + text() + '"';
    if (as<Object>() != nullptr) return "an object";
    if (as<List>() != nullptr) {
      std::string items;
      for (const Setting& item : list()) items += (items.empty() ? "" : ", ") + item.show();
      return "[" + items + "]";
    }
    if (!given()) return absent() ? "missing" : "null";
    char number[32];
    std::snprintf(number, sizeof number, "%.12g", real());
    return number;
  }

 private:
  bool is_number() const { return as<int64_t>() != nullptr || as<double>() != nullptr; }
  [[noreturn]] void wrong(const std::string& expected) const {
    throw std::runtime_error(name_ + " should be " + expected + ", but is " + show());
  }

  Content content_;
  std::string name_;
};

// The host, during one call into the plugin.
class Call {
 public:
  Call(const mb_host& host, mb_call* call) : host_(host), call_(call) {}

  // "a|b" takes the first spelling that is present.
  Setting hf(const std::string& paths) const {
    const size_t bar = paths.find('|');
    Setting first = get(MB_HF, hf_section_ + paths.substr(0, bar));
    if (first.given() || bar == std::string::npos) return first;
    Setting rest = hf(paths.substr(bar + 1));
    return rest.absent() ? first : rest;
  }
  Setting megatron(const std::string& path) const { return get(MB_MEGATRON, path); }

 protected:
  Setting get(int side, const std::string& path) const {
    mb_value value{sizeof value};
    host_.get(call_, side, path.c_str(), &value);
    return unpack(side, path, value).named(path);
  }

  void set(int side, const std::string& path, const Setting& setting) const {
    mb_value value{sizeof value, MB_NULL};
    if (setting.absent()) return;
    if (const auto* flag = setting.as<bool>()) value = {sizeof value, MB_BOOL, *flag ? 1 : 0};
    if (const auto* integer = setting.as<int64_t>()) value = {sizeof value, MB_INTEGER, *integer};
    if (const auto* real = setting.as<double>()) value = {sizeof value, MB_REAL, 0, *real};
    if (const auto* text = setting.as<std::string>()) value = {sizeof value, MB_TEXT, 0, 0, text->c_str()};
    const auto* list = setting.as<Setting::List>();
    if (list != nullptr) value.kind = MB_LIST;
    host_.set(call_, side, path.c_str(), &value);
    for (size_t i = 0; list != nullptr && i < list->size(); ++i) set(side, path + "/" + std::to_string(i), (*list)[i]);
  }

  const mb_host& host_;
  mb_call* call_;
  std::string hf_section_;

 private:
  Setting unpack(int side, const std::string& path, const mb_value& value) const {
    switch (value.kind) {
      case MB_NULL: return nullptr;
      case MB_BOOL: return value.integer != 0;
      case MB_INTEGER: return value.integer;
      case MB_REAL: return value.real;
      case MB_TEXT: return std::string(value.text);
      case MB_OBJECT: return Setting::Object{value.integer};
      case MB_LIST: {
        Setting::List items;
        for (int64_t i = 0; i < value.integer; ++i) items.push_back(get(side, path + "/" + std::to_string(i)));
        return items;
      }
      default: return {};
    }
  }
};

}  // namespace mbridge::sdk
