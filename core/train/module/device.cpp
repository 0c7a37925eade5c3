#include "core/train/module/device.hpp"

#include <algorithm>

namespace mbridge::module {

std::shared_ptr<std::byte> Device::lend_zeros(size_t bytes) {
  const auto [first, last] = lent_.equal_range(bytes);
  auto found = std::find_if(first, last, [](const auto& entry) { return entry.second.use_count() == 1; });
  if (found == last) found = lent_.emplace(bytes, backend->allocate(bytes, Memory::device));
  stream_->fill(found->second.get(), 0, bytes);
  stream_->synchronize();
  return found->second;
}

void Device::run(const ops::Op& op) {
  if (const size_t needed = backend->prepare(op).workspace_bytes; needed > workspace_bytes_) {
    workspace_ = backend->allocate(needed, Memory::device);
    workspace_bytes_ = needed;
  }
  stream_->run(op, {workspace_.get(), workspace_bytes_});
  stream_->synchronize();
}

}  // namespace mbridge::module
