#pragma once

#include <string_view>

namespace mbridge::zip {

constexpr std::string_view kLocalHeader = "PK\3\4";
constexpr std::string_view kDescriptor = "PK\7\10";
constexpr std::string_view kDirectoryRecord = "PK\1\2";
constexpr std::string_view kEnd = "PK\5\6";
constexpr std::string_view kEnd64 = "PK\6\6";
constexpr std::string_view kEnd64Locator = "PK\6\7";

}  // namespace mbridge::zip
