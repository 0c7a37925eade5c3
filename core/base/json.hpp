#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>

namespace mbridge {

using Json = nlohmann::json;

constexpr int kMaxNesting = 64;

// Parses a JSON object as Python writes it: `Infinity` and `NaN` are numbers. `origin` names the text in errors.
Json parse_json_object(std::string_view text, const std::string& origin);

// Indented, with a final newline, and with non-finite numbers as Python writes them.
std::string dump_json(const Json& json);

// A short form for messages.
std::string show(const Json& json);

// The member of an object, or null if there is none.
const Json& member(const Json& object, std::string_view key);

// Python's idea of a true value.
bool truthy(const Json& json);

}  // namespace mbridge
