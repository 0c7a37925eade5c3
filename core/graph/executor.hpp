#pragma once

#include <functional>
#include <map>
#include <utility>

#include "core/graph/device/backend.hpp"
#include "core/graph/memory_plan.hpp"

namespace mbridge::graph {

// A tensor that keeps its block of the plan in use.
struct Array : Tensor {
  std::shared_ptr<void> memory;

  Array view(const Tensor& part) const { return {part, memory}; }
};

struct Extent {
  DType dtype;
  int64_t rows, heads, width;

  static Extent of(const Tensor& like) { return {like.dtype, like.rows, like.heads, like.width}; }
  static Extent vector(DType dtype, int64_t count) { return {dtype, 1, 1, count}; }
  size_t bytes() const { return rows * heads * width * size_of(dtype); }
};

inline size_t bytes_of(const Tensor& tensor) { return Extent::of(tensor).bytes(); }

// One run of a plan.
struct Frame {
  MemoryPlan& plan;
  std::byte* held = nullptr;
  size_t next = 0;
  bool left_plan = false;
};

// Runs ops on one device. Until start() it only takes note of them and of the memory that they need, so the same code
// plans a run, describes it, and does it.
class Executor {
 public:
  // Without a back end it can only plan, and knows no workspace.
  explicit Executor(Backend* backend) : backend_(backend) {}

  bool planning() const { return !stream_; }
  Backend& backend() const { return *backend_; }
  Stream& stream() const { return *stream_; }

  // Memory for the whole run, zeroed. Its address is real once the run has started.
  using Kept = size_t;
  using Fill = std::function<void(std::byte* host_memory)>;
  Kept keep(const std::string& purpose, const Extent& extent, Fill initial = nullptr);
  Tensor operator[](Kept kept) const { return kept_[kept].tensor; }

  // The same, for whoever first asks by this name.
  Tensor named(const std::string& name, const std::string& purpose, const Extent& extent, Fill initial = nullptr);

  std::vector<Tensor> kept_for(const std::string& purpose) const;

  // Arrays come from the current frame. A plan is complete once it has been adopted, and must then stay.
  void enter(std::shared_ptr<Frame> frame) { frame_ = std::move(frame); }
  void adopt(MemoryPlan& plan);
  Array allocate(const Extent& extent);

  std::map<std::string, size_t> bytes_by_purpose() const;
  size_t total_bytes() const;
  const std::set<std::string>& kernels() const { return kernels_; }
  void start();

  void run(const ops::Op& op);
  void copy(const Tensor& from, const Tensor& to) { run(ops::Add{.a = from, .out = to}); }

  // These take dense tensors. `use` is called by the next synchronize() at the latest.
  void zero(const Tensor& tensor);
  void write(const Tensor& tensor, const Fill& fill);
  Array upload(std::span<const int32_t> values, int64_t rows, int64_t width);  // planning needs no values
  Array upload(std::span<const int32_t> values) { return upload(values, 1, std::ssize(values)); }
  void read(const Tensor& tensor, std::function<void(const std::byte* host_memory)> use);
  void synchronize();

  // The most that write() and read() take without it having been planned.
  static constexpr size_t kTileBytes = 8 << 20;

 private:
  struct KeptTensor {
    std::string purpose;
    Tensor tensor;
    Fill initial;
  };

  size_t scratch_bytes() const;
  std::byte* imagined_address(size_t bytes);
  std::byte* stage(size_t bytes);

  Backend* backend_;
  std::vector<KeptTensor> kept_;
  std::map<std::string, Kept> names_;
  std::vector<MemoryPlan*> plans_;
  std::shared_ptr<Frame> frame_;
  std::set<std::string> kernels_;
  size_t imagined_bytes_ = 0;
  size_t workspace_bytes_ = 0;
  size_t staging_bytes_ = 4 * kTileBytes, staged_bytes_ = 0;
  std::vector<std::function<void()>> arriving_;

  Buffer memory_{nullptr, nullptr}, staging_{nullptr, nullptr};
  std::byte* scratch_ = nullptr;
  std::byte* workspace_ = nullptr;
  std::unique_ptr<Stream> stream_;  // last, so that its work ends before the memory goes
};

}  // namespace mbridge::graph
