#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace mbridge {

// "1.25 GB", in powers of 1000.
std::string format_bytes(uint64_t bytes);

// "0.42 s", "3 min 05 s" or "2 h 10 min".
std::string format_seconds(double seconds);

// The first `limit` items with commas between, then "and N more".
std::string list_some(const std::vector<std::string>& items, size_t limit = 8);

// Names come from files, so control characters other than newlines are spelled out before they reach a terminal.
std::string printable(std::string_view text);

std::string_view trim(std::string_view text);
std::vector<std::string> split(std::string_view text, char separator);

// A whole decimal number, or nothing.
std::optional<int64_t> parse_integer(std::string_view text);

// The variable's value, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

}  // namespace mbridge
