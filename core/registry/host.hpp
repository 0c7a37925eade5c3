#pragma once

#include <cstring>

#include "core/base/error.hpp"
#include "mbridge/abi.h"

namespace mbridge {

// The functions that plugins call.
const mb_host& host_table();

// A plugin's struct, whether it was built against an earlier or a later header.
template <class Struct>
Struct read_sized(const Struct* from) {
  if (from == nullptr) fail("it passed a null pointer");
  Struct copy{};
  std::memcpy(&copy, from, std::min(from->struct_size, sizeof copy));
  return copy;
}

inline std::string read_name(const char* name) {
  if (name == nullptr || *name == '\0') fail("it gave something no name");
  return name;
}

}  // namespace mbridge
