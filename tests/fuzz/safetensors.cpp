#include "core/formats/safetensors.hpp"

#include "tests/fuzz/fuzz_target.hpp"

// A tensor that is accepted must lie within the file.
void parse(const mbridge::Bytes& bytes) {
  for (const auto& [info, offset] : mbridge::safetensors::read_header(bytes)) {
    if (offset > bytes.size() || info.bytes() > bytes.size() - offset) std::abort();
  }
}
