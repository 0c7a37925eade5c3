#include "core/base/json.hpp"

#include <array>
#include <cmath>
#include <limits>

#include "core/base/error.hpp"

namespace mbridge {
namespace {

// JSON has no non-finite numbers, so they pass through the library as strings that no real file holds.
struct NonFinite {
  std::string_view word;
  double value;

  std::string marker() const { return fmt::format("\x01{}", word); }
  std::string quoted_marker() const { return fmt::format("\"\\u0001{}\"", word); }
  bool is(double number) const { return number == value || (std::isnan(number) && std::isnan(value)); }
};
constexpr std::array<NonFinite, 3> kNonFinite{{{"Infinity", std::numeric_limits<double>::infinity()},
                                               {"-Infinity", -std::numeric_limits<double>::infinity()},
                                               {"NaN", std::numeric_limits<double>::quiet_NaN()}}};

std::string quote_non_finite(std::string_view text, const std::string& origin) {
  std::string result;
  int depth = 0;
  size_t copied = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
    } else if (text[i] == '[' || text[i] == '{') {
      if (++depth > kMaxNesting) fail("{} is nested past the limit of {} levels", origin, kMaxNesting);
    } else if (text[i] == ']' || text[i] == '}') {
      --depth;
    } else {
      for (const NonFinite& number : kNonFinite) {
        if (!text.substr(i).starts_with(number.word)) continue;
        result.append(text.substr(copied, i - copied)).append(number.quoted_marker());
        copied = i + number.word.size();
        i = copied - 1;
        break;
      }
    }
  }
  return result.append(text.substr(copied));
}

template <class Visit>
void for_each_leaf(Json& json, const Visit& visit) {
  if (!json.is_structured()) return visit(json);
  for (Json& child : json) for_each_leaf(child, visit);
}

}  // namespace

Json parse_json_object(std::string_view text, const std::string& origin) {
  const std::string standard = quote_non_finite(text, origin);
  Json json;
  try {
    json = Json::parse(standard);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    fail("{} is not valid JSON in UTF-8: {}", origin, what.substr(what.find(']') + 2, 200));
  }
  if (!json.is_object()) fail("{} should hold a JSON object, but holds {}", origin, show(json));
  if (standard.size() == text.size()) return json;
  for_each_leaf(json, [](Json& leaf) {
    for (const NonFinite& number : kNonFinite) {
      if (leaf.is_string() && leaf == number.marker()) leaf = number.value;
    }
  });
  return json;
}

std::string dump_json(const Json& json) {
  Json marked = json;
  for_each_leaf(marked, [](Json& leaf) {
    for (const NonFinite& number : kNonFinite) {
      if (leaf.is_number_float() && number.is(leaf.get<double>())) leaf = number.marker();
    }
  });
  std::string text = marked.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
  for (const NonFinite& number : kNonFinite) {
    const std::string marker = number.quoted_marker();
    for (size_t at = 0; (at = text.find(marker, at)) != std::string::npos;)
      text.replace(at, marker.size(), number.word);
  }
  return text;
}

std::string show(const Json& json) {
  const std::string text = json.dump(-1, ' ', false, Json::error_handler_t::replace);
  return text.size() <= 300 ? text : text.substr(0, 300) + "...";
}

const Json& member(const Json& object, std::string_view key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

bool truthy(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number()) return json.get<double>() != 0;
  return json.is_string() ? !json.get_ref<const std::string&>().empty() : !json.empty();
}

}  // namespace mbridge
