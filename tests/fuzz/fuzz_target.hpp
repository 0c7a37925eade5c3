#pragma once

#include "core/base/error.hpp"
#include "core/io/file.hpp"

// Parses untrusted bytes. It may refuse them with an Error; anything else that goes wrong is a fault.
void parse(const mbridge::Bytes& bytes);

// NOLINTNEXTLINE(misc-definitions-in-headers): each fuzzer is one translation unit.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    parse(mbridge::MemoryBytes({reinterpret_cast<const char*>(data), size}, "input"));
  } catch (const mbridge::Error&) {
    return 0;
  }
  return 0;
}
