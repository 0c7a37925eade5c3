#include "core/train/recipe_values.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <filesystem>
#include <iterator>
#include <sstream>

#include "core/base/text.hpp"

namespace mbridge::train {
namespace {

std::string folded(std::string_view word) {
  std::string result(trim(word));
  for (char& c : result) c = c == '-' ? '_' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

std::string digits_of(std::string_view text) {
  std::string digits(trim(text));
  if (digits.starts_with('+')) digits.erase(0, 1);
  std::erase(digits, '_');
  return digits;
}

std::optional<double> parse_number(std::string_view text) {
  const std::string digits = digits_of(text);
  const char* const last = digits.data() + digits.size();
  double value = 0;
  const auto [end, error] = std::from_chars(digits.data(), last, value);
  if (error != std::errc() || end != last || !std::isfinite(value)) return std::nullopt;
  return value;
}

// The shell does not expand `~` after `=`, nor YAML at all.
std::string with_home(const std::string& path) {
  return path.starts_with("~/") ? environment("HOME").value_or("~") + path.substr(1) : path;
}

// A list may also be one scalar: `a,b` or `[a,b]`.
YAML::Node as_list(const YAML::Node& node) {
  if (node.IsSequence()) return node;
  YAML::Node list(YAML::NodeType::Sequence);
  if (!node.IsScalar()) {
    list.push_back(node);
    return list;
  }
  const std::string text(trim(node.Scalar()));
  if (text.starts_with('[') && text.ends_with(']')) return YAML::Load(text);
  for (const std::string& item : split(text, ',')) list.push_back(std::string(trim(item)));
  return list;
}

// Whether the items are Megatron's `0.7 a 0.3 b`.
bool alternates_weights(const YAML::Node& list) {
  for (size_t i = 0; i < list.size(); i += 2) {
    if (!parse_number(list[i].Scalar())) return false;
  }
  return list.size() > 0 && list.size() % 2 == 0;
}

YAML::Node blend_items(const YAML::Node& node) {
  if (!node.IsScalar()) return as_list(node);
  // A file's name may hold commas, brackets and spaces.
  const std::string path = with_home(node.Scalar());
  std::error_code ignored;
  if (std::filesystem::exists(path, ignored) || std::filesystem::exists(path + ".idx", ignored))
    return YAML::Node(std::vector{path});
  std::istringstream text(path);
  const YAML::Node words(std::vector<std::string>(std::istream_iterator<std::string>(text), {}));
  return path.find(',') == std::string::npos && alternates_weights(words) ? words : as_list(node);
}

// Scalar() is empty for any other kind of node, and no reader takes an empty text.
bool read(const Key&, const YAML::Node& node, bool& field) {
  const std::string word = folded(node.Scalar());
  field = word == "true" || word == "yes" || word == "on" || word == "1";
  return field || word == "false" || word == "no" || word == "off" || word == "0";
}

bool read(const Key& key, const YAML::Node& node, double& field) {
  const auto number = parse_number(node.Scalar());
  field = number.value_or(0);
  return number && key.range.holds(field);
}

bool read(const Key& key, const YAML::Node& node, int64_t& field) {
  double number = 0;
  if (!read(key, node, number) || number != std::floor(number) || number >= 0x1p63) return false;
  field =
      parse_integer(digits_of(node.Scalar())).value_or(static_cast<int64_t>(number));  // a double rounds a long seed
  return true;
}

template <class Value>
bool read(const Key& key, const YAML::Node& node, std::optional<Value>& field) {
  return read(key, node, field.emplace());
}

bool read(const Key& key, const YAML::Node& node, std::string& field) {
  if (key.choices.empty()) {
    field = with_home(node.Scalar());
    return !field.empty();
  }
  const auto choice = std::ranges::find(key.choices, folded(node.Scalar()), folded);
  if (choice != key.choices.end()) field = *choice;
  return choice != key.choices.end();
}

bool read(const Key&, const YAML::Node& node, std::vector<std::string>& field) {
  for (const YAML::Node& item : as_list(node)) field.push_back(item.Scalar());
  return !field.empty() && std::ranges::count(field, "") == 0;
}

bool read(const Key& key, const YAML::Node& node, Blend& field) {
  const auto add = [&](const YAML::Node& path, const YAML::Node& weight) {
    auto& part = field.emplace_back();
    return read(key, path, part.path) && (weight.IsNull() || (read(key, weight, part.weight) && *part.weight > 0));
  };
  const YAML::Node items = blend_items(node);
  const bool alternating = alternates_weights(items);
  for (size_t i = 0; i < items.size(); i += alternating ? 2 : 1) {
    const YAML::Node item = items[i];
    if (item.IsMap()) {
      const bool weighted = item["weight"].IsDefined();
      if (!item["path"] || item.size() != (weighted ? 2 : 1)) return false;
      if (!add(item["path"], weighted ? item["weight"] : YAML::Node())) return false;
    } else if (!(alternating ? add(items[i + 1], item) : add(item, YAML::Node()))) {
      return false;
    }
    if (field.back().weight.has_value() != field.front().weight.has_value()) return false;
  }
  return !field.empty();
}

}  // namespace

bool assign(const Key& key, const YAML::Node& value) {
  try {
    return std::visit([&](auto* field) { return read(key, value, *field); }, key.field);
  } catch (const YAML::ParserException&) {
    return false;
  }
}

}  // namespace mbridge::train
