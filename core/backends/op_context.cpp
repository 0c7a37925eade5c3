#include "core/backends/op_context.hpp"

#include <algorithm>

#include "core/base/error.hpp"

namespace mbridge {

void OpContext::note(std::string_view kernels) {
  if (preparing_) plan_.kernels.emplace(kernels);
}

void* OpContext::take(size_t bytes) {
  const size_t begin = round_up(used_, 256);
  used_ = begin + bytes;
  plan_.workspace_bytes = std::max(plan_.workspace_bytes, used_);
  if (preparing_) return reinterpret_cast<void*>(256 + begin);
  if (used_ > workspace_.size()) {
    fail("an op needs at least {} bytes of workspace, but was given {}: prepare it at its largest size", used_,
         workspace_.size());
  }
  return workspace_.data() + begin;
}

}  // namespace mbridge
