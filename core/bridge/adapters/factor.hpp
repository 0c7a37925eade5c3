#pragma once

#include "core/bridge/adapters/block_cache.hpp"
#include "core/formats/source.hpp"

namespace mbridge {

// Where one side of a low-rank product lies in a tensor. Element (k, i) has k along the rank, and i along the rows or
// the columns of the adapted weight. A vector, such as DoRA's magnitudes, is a factor of rank one.
struct Factor {
  enum class Axes : uint8_t { rank_first, rank_last, vector };

  uint32_t tensor = 0;
  Axes axes = Axes::rank_first;
  int32_t layer = -1;  // on the tensor's leading axes, where it has them
  int32_t expert = -1;
  int32_t first_rank = 0;
  int32_t rank_step = 1;
  int32_t first = 0;
  int32_t step = 1;

  // The part that starts at (k, i), and takes every `every`-th i.
  Factor from(int64_t k, int64_t i, int64_t every = 1) const;

  bool operator==(const Factor&) const = default;
};

// Floats in memory, at data[k * rank_stride + i * stride].
struct FactorBuffer {
  float* data;
  int64_t rank_stride;
  int64_t stride;
};

inline Strided as_strided(float* data, const Dims& strides) {
  return {reinterpret_cast<std::byte*>(data), DType::f32, strides};
}

// Reads the factors of one adapter on demand, so that its size does not matter. Any number of threads may read.
class FactorReader {
 public:
  explicit FactorReader(std::shared_ptr<const Source> stored) : stored_(std::move(stored)) {}

  // Fails on a value that is not finite.
  void read(const Factor& factor, int64_t rank, int64_t count, const FactorBuffer& out) const;

  // Calls `visit(values, first, count)` for consecutive parts, laid out [i, k], until it returns false.
  using Visit = std::function<bool(const float* values, int64_t first, int64_t count)>;
  void scan(const Factor& factor, int64_t rank, int64_t count, const Visit& visit) const;

  bool same_values(const Factor& a, const Factor& b, int64_t rank, int64_t count) const;

 private:
  void read_box(const Factor& factor, int64_t rank, int64_t count, const FactorBuffer& out) const;
  void read_interleaved(const Factor& factor, int64_t rank, int64_t count, const FactorBuffer& out) const;

  std::shared_ptr<const Source> stored_;
  mutable BlockCache expert_groups_{20 << 20};
};

}  // namespace mbridge
