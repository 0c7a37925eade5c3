#pragma once

#include <algorithm>
#include <set>

#include "core/backends/op_context.hpp"

namespace mbridge::cuda {

class Context;

// One of a linear layer's three matrix products, over all rows or for each expert.
struct Product {
  enum class Form {
    forward,          // out [T, N] = a [T, K] b [N, K]^T; b is stacked by expert
    input_gradient,   // out [T, N] = a [T, K] b [K, N];   b is stacked by expert
    weight_gradient,  // out [M, N] = a [T, M]^T b [T, N]; out is stacked by expert
  };
  Form form;
  Tensor a, b, out, expert_offsets;
  float scale = 1;
  bool accumulate = false;
  Tensor bias;

  MBRIDGE_HOST_DEVICE int experts() const { return expert_offsets ? static_cast<int>(expert_offsets.width) - 1 : 1; }

  // The dense product of one expert, whose tokens are rows `begin` to `end`.
  MBRIDGE_HOST_DEVICE Product of_expert(int expert, int64_t begin, int64_t end) const {
    const auto tokens = [&](const Tensor& tensor) { return rows_of(tensor, begin, end - begin); };
    const auto own = [&](const Tensor& stack) {
      return rows_of(stack, expert * (stack.rows / experts()), stack.rows / experts());
    };
    if (form == Form::weight_gradient) return {form, tokens(a), tokens(b), own(out), {}, scale, accumulate, {}};
    return {form, tokens(a), own(b), tokens(out), {}, scale, accumulate, bias ? own(bias) : bias};
  }

  MBRIDGE_HOST_DEVICE int64_t depth() const { return form == Form::weight_gradient ? a.rows : a.width; }

 private:
  MBRIDGE_HOST_DEVICE static Tensor rows_of(Tensor tensor, int64_t first, int64_t count) {
    tensor.data = tensor.dtype == DType::f32 ? static_cast<void*>(tensor.at<float>(first)) : tensor.at<BFloat16>(first);
    tensor.rows = count;
    return tensor;
  }
};

// A product for Blackwell's block-scaled tensor cores. Each factor's scales are padded with zeros to tiles of 128 rows
// by 4 blocks, which follow each other by rows. Scale (r, c) of a tile is its byte 16 (r % 32) + 4 (r / 32) + c.
struct TiledProduct {
  ops::MicroscaledProduct op;
  const float *alpha = nullptr, *beta = nullptr;  // on the device, in place of NVFP4's outer scales and of accumulate
};

// NVIDIA's libraries. Each call returns false, having queued nothing, if they cannot do that work: our own plain
// kernels then do it, and the op's plan says so.
class Libraries {
 public:
  virtual ~Libraries() = default;
  virtual bool multiply(Context& context, const Product& product) = 0;  // which has no bias if it has experts
  virtual bool multiply(Context& context, const ops::QuantizedProduct& product) = 0;
  virtual bool multiply(Context& context, const TiledProduct& product) = 0;
  virtual bool attend(Context& context, const ops::Attention& op) = 0;          // without sinks
  virtual bool attend(Context& context, const ops::AttentionBackward& op) = 0;  // without dsinks
};

struct Device {
  int multiprocessors = 0;
  int capability = 0;  // 90 for Hopper, and 0 for the emulator
  Libraries* libraries = nullptr;
  std::set<ops::MicroFormat> block_scaled;  // the formats whose TiledProduct has passed its check
};

inline std::string format_name(ops::MicroFormat format) {
  return format == ops::MicroFormat::mxfp8 ? "MXFP8" : "NVFP4";
}
inline std::string name_in_hardware(ops::MicroFormat format) { return "block-scaled " + format_name(format); }

// What an op needs while it queues its kernels.
class Context : public OpContext {
 public:
  static OpPlan prepare(const Device& device, const ops::Op& op);
  static void run(const Device& device, const ops::Op& op, void* stream, std::span<std::byte> workspace);

  const Device& device() const { return device_; }
  void* stream() const { return stream_; }

  // Plans the workspace of a path that only other sizes will take, and leaves its kernels unnamed.
  template <class Path>
  void leave_room_for(const Path& path) {
    if (!preparing_) return;
    const Scope scope(*this);
    const std::set<std::string> named = plan_.kernels;
    path();
    plan_.kernels = named;
  }

 private:
  explicit Context(const Device& device) : device_(device) {}
  void enqueue_op(const ops::Op& op);

  const Device& device_;
  void* stream_ = nullptr;
};

// Each op is defined in one file of kernels/.
template <class Op>
void enqueue(Context& context, const Op& op);

// A window that no document fills hides nothing, and may be too wide for the kernels' 32-bit positions.
MBRIDGE_HOST_DEVICE bool has_window(const ops::Attention& op) {
  return op.causal && op.window > 0 && op.window < (op.key_counts ? op.key_documents : op.documents).longest;
}

// Whether every row and head of the tensor starts on a multiple of `bytes`, and has a multiple of that many.
inline bool is_aligned(const Tensor& tensor, int64_t bytes = 16) {
  const int64_t steps = tensor.width | tensor.row_stride | tensor.head_stride;
  return (reinterpret_cast<uintptr_t>(tensor.data) | steps * size_of(tensor.dtype)) % bytes == 0;
}

}  // namespace mbridge::cuda
