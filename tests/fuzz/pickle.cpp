#include "core/formats/pickle.hpp"

#include "core/formats/torch_dist_index.hpp"
#include "tests/fuzz/fuzz_target.hpp"

void parse(const mbridge::Bytes& bytes) {
  const mbridge::pickle::Document plain(bytes);
  mbridge::torch_dist::read_index(bytes);
}
