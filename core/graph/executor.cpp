#include "core/graph/executor.hpp"

#include <stdexcept>

namespace mbridge::graph {
namespace {

size_t aligned(size_t bytes) { return (bytes + 255) / 256 * 256; }

Tensor at_address(std::byte* address, const Extent& extent) {
  return Tensor::dense(address, extent.dtype, extent.rows, extent.heads, extent.width);
}

}  // namespace

std::byte* Executor::imagined_address(size_t bytes) {
  constexpr uintptr_t kBase = uintptr_t{1} << 56;  // no process has memory there
  return reinterpret_cast<std::byte*>(kBase + std::exchange(imagined_bytes_, imagined_bytes_ + aligned(bytes)));
}

Executor::Kept Executor::keep(const std::string& purpose, const Extent& extent, Fill initial) {
  if (!planning()) throw std::logic_error("memory for " + purpose + " was not planned");
  kept_.push_back({purpose, at_address(imagined_address(extent.bytes()), extent), std::move(initial)});
  return kept_.size() - 1;
}

Tensor Executor::named(const std::string& name, const std::string& purpose, const Extent& extent, Fill initial) {
  auto found = names_.find(name);
  if (found == names_.end()) found = names_.emplace(name, keep(purpose, extent, std::move(initial))).first;
  return (*this)[found->second];
}

std::vector<Tensor> Executor::kept_for(const std::string& purpose) const {
  std::vector<Tensor> tensors;
  for (const KeptTensor& each : kept_) {
    if (each.purpose == purpose) tensors.push_back(each.tensor);
  }
  return tensors;
}

void Executor::adopt(MemoryPlan& plan) {
  plan.place_held();
  plans_.push_back(&plan);
}

size_t Executor::scratch_bytes() const {
  size_t bytes = 0;
  for (MemoryPlan* plan : plans_) bytes = std::max(bytes, plan->scratch_bytes());
  return bytes;
}

Array Executor::allocate(const Extent& extent) {
  std::vector<MemoryPlan::Block>& blocks = frame_->plan.blocks;
  const size_t index = frame_->next++;
  std::byte* address = nullptr;
  if (planning()) {
    blocks.push_back({aligned(extent.bytes())});
    address = imagined_address(extent.bytes());
  } else {
    // Going on would let two arrays share memory.
    if (frame_->left_plan || index >= blocks.size() || extent.bytes() > blocks[index].bytes)
      throw std::logic_error("a step has left its memory plan");
    address = (blocks[index].is_held ? frame_->held : scratch_) + blocks[index].offset;
  }
  const auto release = [frame = frame_, index, traces = planning()](void* /*address*/) {
    size_t& planned = frame->plan.blocks[index].released_at;
    if (traces) planned = frame->next;
    frame->left_plan |= frame->next > planned;
  };
  return {at_address(address, extent), std::shared_ptr<void>(address, release)};
}

std::map<std::string, size_t> Executor::bytes_by_purpose() const {
  std::map<std::string, size_t> bytes{{"activations", scratch_bytes()}, {"workspace", aligned(workspace_bytes_)}};
  for (const KeptTensor& each : kept_) bytes[each.purpose] += aligned(bytes_of(each.tensor));
  return bytes;
}

size_t Executor::total_bytes() const {
  size_t total = 0;
  for (const auto& [purpose, bytes] : bytes_by_purpose()) total += bytes;
  return total;
}

void Executor::start() {
  frame_.reset();
  memory_ = backend_->allocate(total_bytes(), Memory::device);
  for (const KeptTensor& each : kept_) {
    if (each.initial) staging_bytes_ = std::max(staging_bytes_, aligned(bytes_of(each.tensor)));
  }
  if (!backend_->is_host()) staging_ = backend_->allocate(staging_bytes_, Memory::pinned);
  stream_ = backend_->make_stream();
  scratch_ = memory_.get();
  workspace_ = scratch_ + scratch_bytes();
  std::byte* next = workspace_ + aligned(workspace_bytes_);
  for (KeptTensor& each : kept_) {
    each.tensor.data = std::exchange(next, next + aligned(bytes_of(each.tensor)));
    each.initial ? write(each.tensor, std::exchange(each.initial, nullptr)) : zero(each.tensor);
  }
}

void Executor::run(const ops::Op& op) {
  if (!planning()) return stream_->run(op, {workspace_, workspace_bytes_});
  if (backend_ == nullptr) return;
  OpPlan plan = backend_->prepare(op);
  workspace_bytes_ = std::max(workspace_bytes_, plan.workspace_bytes);
  kernels_.merge(plan.kernels);
}

void Executor::zero(const Tensor& tensor) {
  if (!planning()) stream_->fill(tensor.data, 0, bytes_of(tensor));
}

// Pinned memory is handed out in a ring, so the host waits for the device only once a round.
std::byte* Executor::stage(size_t bytes) {
  if (planning()) {
    staging_bytes_ = std::max(staging_bytes_, 2 * aligned(bytes));
    return nullptr;
  }
  if (bytes > staging_bytes_) throw std::logic_error("a copy between host and device was not planned");
  if (staged_bytes_ + bytes > staging_bytes_) synchronize();
  return staging_.get() + std::exchange(staged_bytes_, staged_bytes_ + aligned(bytes));
}

void Executor::write(const Tensor& tensor, const Fill& fill) {
  if (!planning() && backend_->is_host()) return fill(static_cast<std::byte*>(tensor.data));
  std::byte* staged = stage(bytes_of(tensor));
  if (planning()) return;
  fill(staged);
  stream_->copy(tensor.data, staged, bytes_of(tensor));
}

Array Executor::upload(std::span<const int32_t> values, int64_t rows, int64_t width) {
  Array array = allocate({DType::i32, rows, 1, width});
  write(array, [&](std::byte* to) { std::copy(values.begin(), values.end(), reinterpret_cast<int32_t*>(to)); });
  return array;
}

void Executor::read(const Tensor& tensor, std::function<void(const std::byte*)> use) {
  if (!planning() && backend_->is_host()) return use(static_cast<const std::byte*>(tensor.data));
  std::byte* staged = stage(bytes_of(tensor));
  if (planning()) return;
  stream_->copy(staged, tensor.data, bytes_of(tensor));
  arriving_.emplace_back([use = std::move(use), staged] { use(staged); });
}

void Executor::synchronize() {
  if (planning()) return;
  stream_->synchronize();
  for (const auto& deliver : std::exchange(arriving_, {})) deliver();
  staged_bytes_ = 0;
}

}  // namespace mbridge::graph
