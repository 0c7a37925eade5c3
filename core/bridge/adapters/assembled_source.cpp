#include "core/bridge/adapters/assembled_source.hpp"

namespace mbridge {
namespace {

// The terms of first, first + step, ... that fall on one axis of a box, and where the first of them is in a buffer.
struct Terms {
  int64_t skipped = 0;
  int64_t count = 1;
  int64_t position = 0;
  int64_t stride = 1;
};

Terms terms_within(const Box& box, int axis, int64_t first, int64_t step, int64_t count) {
  const auto terms_before = [&](int64_t end) { return std::clamp<int64_t>((end - first + step - 1) / step, 0, count); };
  const int64_t skipped = terms_before(box.offset[axis]);
  const int64_t stride = dense_strides(box.size)[axis];
  return {skipped, terms_before(box.offset[axis] + box.size[axis]) - skipped,
          (first + skipped * step - box.offset[axis]) * stride, step * stride};
}

}  // namespace

uint32_t AssembledSource::add(TensorInfo info, Read background) {
  if (background) backgrounds_[patches_.size()] = std::move(background);
  patches_.emplace_back();
  return add_tensor(std::move(info));
}

void AssembledSource::place(const Stack& stack, const Matrix& matrix, const Places& places) {
  const auto patch = [&](const Factor& from, const Factor& to, int32_t rank, int64_t count, float gain = 1) {
    patches_[to.tensor].push_back({from, to, rank, static_cast<int32_t>(count), gain});
  };
  for (const Stack::Block& block : stack.blocks) {
    const Update& update = block.update;
    patch(update.left, places.left.from(block.first_rank, block.left_row, block.step), update.rank, update.rows,
          gain_of(update, scale_));
    if (block.leads) patch(update.right, places.right.from(block.first_rank, 0), update.rank, matrix.columns);
    if (!adapter_->is_dora) continue;
    matrix.is_embedding
        ? patch(update.magnitude, places.magnitude, 1, matrix.columns)
        : patch(update.magnitude, places.magnitude.from(0, block.magnitude_row, block.step), 1, update.rows);
  }
}

void AssembledSource::read(size_t tensor, const Box& box, const Strided& out) const {
  const auto background = backgrounds_.find(tensor);
  if (background != backgrounds_.end() && patches_[tensor].empty()) return background->second(box, out);
  const Scratch scratch;
  auto* values = reinterpret_cast<float*>(scratch.data());
  for_each_tile(box, Scratch::kBytes / sizeof(float), [&](const Box& tile) {
    const Strided staged = as_strided(values, dense_strides(tile.size));
    std::fill_n(values, element_count(tile.size), 0.F);
    if (background != backgrounds_.end()) background->second(tile, staged);
    for (const Patch& patch : patches_[tensor]) apply(patch, tile, values);
    copy_box(tile.size, staged, out.from(difference(tile.offset, box.offset)));
  });
}

void AssembledSource::apply(const Patch& patch, const Box& box, float* out) const {
  const Factor& to = patch.to;
  if (to.expert >= 0 && (to.expert < box.offset[0] || to.expert >= box.offset[0] + box.size[0])) return;
  const int last = box.size.rank() - 1;
  const bool rank_last = to.axes == Factor::Axes::rank_last;
  const Terms along = terms_within(box, rank_last ? last - 1 : last, to.first, to.step, patch.count);
  const Terms ranks = to.axes == Factor::Axes::vector
                          ? Terms()
                          : terms_within(box, rank_last ? last : last - 1, to.first_rank, to.rank_step, patch.rank);
  if (along.count == 0 || ranks.count == 0) return;
  out += along.position + ranks.position + (to.expert >= 0 ? terms_within(box, 0, to.expert, 1, 1).position : 0);
  adapter_->factors->read(patch.from.from(ranks.skipped, along.skipped), ranks.count, along.count,
                          {out, ranks.stride, along.stride});
  for (int64_t i = 0; patch.gain != 1 && i < along.count; ++i) {
    for (int64_t k = 0; k < ranks.count; ++k) out[i * along.stride + k * ranks.stride] *= patch.gain;
  }
}

void AssembledSource::confirm_reads() const {
  adapter_->checkpoint.stored->confirm_reads();
  if (adapter_->base.parameters) adapter_->base.parameters->confirm_reads();
}

std::string AssembledSource::identity() const {
  return adapter_->identity + (adapter_->base.parameters ? adapter_->base.parameters->identity() : "");
}

}  // namespace mbridge
