#include "apps/mbridge/swift_flags.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/base/log.hpp"
#include "core/base/text.hpp"

namespace mbridge::app::swift {
namespace {

Json toggle_of(std::string word) {
  for (char& letter : word) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (std::set<std::string>{"true", "t", "yes", "y", "1"}.contains(word)) return true;
  if (std::set<std::string>{"false", "f", "no", "n", "0"}.contains(word)) return false;
  return {};
}

Json number_of(const std::string& word) {
  if (const auto whole = parse_integer(word)) return *whole;
  double value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  return error == std::errc() && *end == '\0' && std::isfinite(value) ? Json(value) : Json();
}

// Null if the words are not of the type.
Json value_of(Type type, const Words& words) {
  if (type == Type::toggle && words.empty()) return true;
  if (type == Type::list) return words.empty() ? Json() : Json(words);
  if (words.size() != 1) return {};
  return type == Type::toggle ? toggle_of(words[0]) : type == Type::number ? number_of(words[0]) : Json(words[0]);
}

bool allows(const Flag& flag, const Json& value) {
  const auto is_it = [&](const std::string& word) { return value_of(flag.type, {word}) == value; };
  return flag.only.empty() || std::ranges::any_of(split(flag.only, ' '), is_it);
}

std::string joined(const Words& words) { return list_some(words, words.size()); }

}  // namespace

Flags::Flags(std::string command, const Words& words) : command(std::move(command)) {
  const auto is_flag = [](const std::string& word) { return word.starts_with("--"); };
  if (!words.empty() && !is_flag(words[0])) refuse("{} is not a flag, and files of flags are not read", words[0]);
  std::string faults;
  for (auto word = words.begin(); word != words.end();) {
    const auto next = std::find_if(word + 1, words.end(), is_flag);
    Words values(word + 1, next);
    const size_t equals = word->find('=');
    if (equals != std::string::npos) values.insert(values.begin(), word->substr(equals + 1));
    std::string name = word->substr(0, equals).substr(2);
    std::ranges::replace(name, '-', '_');
    if (const auto fault = take(name, values)) faults += fmt::format("\n  --{} {}", name, *fault);
    word = next;
  }
  if (!faults.empty()) refuse("these flags are refused; `mbridge swift --help` lists those that are taken:{}", faults);
}

// Returns what is wrong. The value of an unknown flag is not repeated, as it may be a token.
std::optional<std::string> Flags::take(const std::string& name, const Words& values) {
  const Flag* flag = find(name);
  if (flag == nullptr) return fmt::format("is unknown to `mbridge swift {}`, or needs what mbridge lacks", command);
  if (!flag->why_harmless.empty()) {
    set_aside_[std::string(flag->why_harmless)].push_back("--" + name);
    return std::nullopt;
  }
  const Json value = value_of(flag->type, values);
  constexpr std::array kExpected{"one value", "one number", "true or false", "one value or more"};
  if (value.is_null())
    return fmt::format("takes {}, but has {}", kExpected[static_cast<int>(flag->type)], show(Json(values)));
  if (!allows(*flag, value))
    return fmt::format("is {}, and mbridge has only {}", show(value), joined(split(flag->only, ' ')));
  if (given(name) && given_[name] != value) log::warning("--{} is given again, and the last one counts", name);
  record_[name] = given_[name] = value;
  // The one value that such a flag takes asks for what happens anyway.
  if (!flag->only.empty() && flag->only.find(' ') == std::string_view::npos) read_.insert(name);
  return std::nullopt;
}

const Flag* Flags::find(std::string_view name) const {
  for (const Flag& flag : flag_table()) {
    const bool applies = flag.group == Group::every || (flag.group == Group::exporting) == (command == "export");
    if (applies && flag.name == name) return &flag;
  }
  return nullptr;
}

Json Flags::get(std::string_view name) {
  const Flag* flag = find(name);
  if (flag == nullptr) throw std::logic_error(fmt::format("the table has no --{} for {}", name, command));
  read_.emplace(name);
  if (const auto found = given_.find(name); found != given_.end()) return found->second;
  if (flag->fallback.empty()) return {};
  return record_[std::string(name)] = value_of(flag->type, {std::string(flag->fallback)});
}

std::string Flags::text(std::string_view name) {
  const Json value = get(name);
  return value.is_null() ? "" : value.get<std::string>();
}

Words Flags::list(std::string_view name) {
  const Json value = get(name);
  return value.is_null() ? Words() : value.get<Words>();
}

std::vector<std::pair<std::string, Json>> Flags::mapped(Group group) {
  std::vector<std::pair<std::string, Json>> pairs;
  for (const Flag& flag : flag_table()) {
    if (flag.group != group || flag.native.empty()) continue;
    if (const Json value = get(flag.name); !value.is_null()) pairs.emplace_back(flag.native, value);
  }
  return pairs;
}

void Flags::set_aside(std::string_view name, std::string_view why) {
  if (!given(name)) return;
  read_.emplace(name);
  record_.erase(std::string(name));
  set_aside_[std::string(why)].push_back(fmt::format("--{}", name));
}

void Flags::account_for_the_rest() {
  Words unused;
  for (const auto& [name, value] : given_) {
    if (read_.contains(name)) continue;
    switch (find(name)->group) {
      case Group::adapter:
      case Group::new_adapter: set_aside(name, "no new adapter is made"); break;
      case Group::images: set_aside(name, "the model takes only text"); break;
      default: unused.push_back("--" + name);
    }
  }
  if (!unused.empty()) refuse("{} cannot go with the other flags of this `mbridge swift {}`", joined(unused), command);
  for (const auto& [why, names] : set_aside_) log::info("no effect, as {}: {}", why, joined(names));
}

}  // namespace mbridge::app::swift
