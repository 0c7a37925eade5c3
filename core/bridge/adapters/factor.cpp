#include "core/bridge/adapters/factor.hpp"

#include <cmath>

#include "core/bridge/adapters/merge_kernel.hpp"

namespace mbridge {
namespace {

constexpr int64_t kPartFloats = 64 << 10;
constexpr int64_t kGroupFloats = 1 << 20;

Strided target_of(const FactorBuffer& out) { return as_strided(out.data, {out.rank_stride, out.stride}); }

bool is_finite(const FactorBuffer& values, int64_t rank, int64_t count) {
  if (values.rank_stride == 1 && values.stride == rank) return std::isfinite(sum_of_squares(values.data, rank * count));
  bool finite = true;
  for (int64_t k = 0; k < rank; ++k) {
    const float* line = values.data + k * values.rank_stride;
    if (values.stride == 1) finite &= std::isfinite(sum_of_squares(line, count));
    for (int64_t i = 0; values.stride != 1 && i < count; ++i) finite &= std::isfinite(line[i * values.stride]);
  }
  return finite;
}

}  // namespace

Factor Factor::from(int64_t k, int64_t i, int64_t every) const {
  Factor part = *this;
  part.first_rank += static_cast<int32_t>(k * rank_step);
  part.first += static_cast<int32_t>(i * step);
  part.step *= static_cast<int32_t>(every);
  return part;
}

void FactorReader::read(const Factor& factor, int64_t rank, int64_t count, const FactorBuffer& out) const {
  if (factor.rank_step > 1) {
    read_interleaved(factor, rank, count, out);
  } else if (factor.step > 1) {
    const int64_t span = (count - 1) * factor.step + 1;
    std::vector<float> holder(rank * span);
    read_box(factor, rank, span, {holder.data(), 1, rank});
    copy_box({rank, count}, as_strided(holder.data(), {1, rank * factor.step}), target_of(out));
  } else {
    read_box(factor, rank, count, out);
  }
  if (!is_finite(out, rank, count)) {
    stored_->confirm_reads();  // damage is the likelier cause, if a checksum shows it
    fail("{} in {} holds a value that is not finite. Did the training diverge?", stored_->tensor(factor.tensor).name,
         stored_->origin(factor.tensor));
  }
}

void FactorReader::read_box(const Factor& factor, int64_t rank, int64_t count, const FactorBuffer& out) const {
  Box box;
  Dims strides;
  const auto add_axis = [&](int64_t offset, int64_t size, int64_t stride) {
    box.offset.push_back(offset);
    box.size.push_back(size);
    strides.push_back(stride);
  };
  if (factor.layer >= 0) add_axis(factor.layer, 1, 0);
  if (factor.expert >= 0) add_axis(factor.expert, 1, 0);
  if (factor.axes == Factor::Axes::rank_first) add_axis(factor.first_rank, rank, out.rank_stride);
  add_axis(factor.first, count, out.stride);
  if (factor.axes == Factor::Axes::rank_last) add_axis(factor.first_rank, rank, out.rank_stride);
  stored_->read(factor.tensor, box, as_strided(out.data, strides));
}

// The tensor is [i, k, expert]. One expert costs a pass over all of it, so each pass serves a group of them.
void FactorReader::read_interleaved(const Factor& factor, int64_t rank, int64_t count, const FactorBuffer& out) const {
  const Dims& shape = stored_->tensor(factor.tensor).shape;
  const int64_t experts = factor.rank_step;
  const int64_t whole_rank = shape[1] / experts;
  const int64_t each = shape[0] * whole_rank;
  const int64_t group = std::max<int64_t>(kGroupFloats / each, 1);
  const int64_t expert = factor.first_rank % experts;
  const int64_t first_expert = expert / group * group;
  const int64_t members = std::min(group, experts - first_expert);
  const BlockCache::Block block = expert_groups_.get({factor.tensor, first_expert}, members * each, [&](float* values) {
    const int64_t rows = std::max<int64_t>(kPartFloats / shape[1], 1);
    std::vector<float> part(rows * shape[1]);
    for_each_tile(Box::whole(shape), rows * shape[1], [&](const Box& tile) {
      stored_->read(factor.tensor, tile, as_strided(part.data(), {shape[1], 1}));
      copy_box({members, tile.size[0] * whole_rank}, as_strided(part.data() + first_expert, {1, experts}),
               as_strided(values + tile.offset[0] * whole_rank, {each, 1}));
    });
  });
  const float* start =
      block.get() + (expert - first_expert) * each + factor.first * whole_rank + factor.first_rank / experts;
  copy_box({rank, count}, as_strided(const_cast<float*>(start), {1, whole_rank * factor.step}), target_of(out));
}

void FactorReader::scan(const Factor& factor, int64_t rank, int64_t count, const Visit& visit) const {
  const int64_t most = std::min(count, std::max<int64_t>(kPartFloats / rank, 1));
  std::vector<float> values(most * rank);
  for (int64_t first = 0; first < count; first += most) {
    const int64_t part = std::min(most, count - first);
    read(factor.from(0, first), rank, part, {values.data(), 1, rank});
    if (!visit(values.data(), first, part)) return;
  }
}

bool FactorReader::same_values(const Factor& a, const Factor& b, int64_t rank, int64_t count) const {
  bool same = true;
  const auto compare = [&](int64_t ranks) {
    scan(a, ranks, count, [&](const float* values, int64_t first, int64_t part) {
      std::vector<float> others(part * ranks);
      read(b.from(0, first), ranks, part, {others.data(), 1, ranks});
      return same = std::equal(others.begin(), others.end(), values);
    });
    return same;
  };
  // Factors that were trained apart differ in their first row already.
  return a == b || (compare(1) && compare(rank));
}

}  // namespace mbridge
