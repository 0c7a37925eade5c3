#include "core/formats/torch_archive.hpp"
#include "tests/fuzz/fuzz_target.hpp"

// A tensor that is accepted must lie within the archive.
void parse(const mbridge::Bytes& bytes) {
  const mbridge::TorchArchive archive(bytes);
  const auto [dtype, shape, array] = archive.tensor(archive.root());
  if (element_count(shape) == 0) return;
  const int64_t last = dot(difference(shape, mbridge::Dims::filled(shape.rank(), 1)), array.strides);
  if (array.offset + (last + 1) * size_of(dtype) > bytes.size()) std::abort();
}
