#include "core/train/computed_source.hpp"

namespace mbridge::train {

void ComputedSource::add(TensorInfo info, Read read) {
  add_tensor(std::move(info));
  reads_.push_back(std::move(read));
}

void ComputedSource::add(std::string name, const std::shared_ptr<const Source>& from, size_t tensor) {
  inner_.insert(from);
  add({std::move(name), from->tensor(tensor).shape, from->tensor(tensor).dtype},
      [source = from.get(), tensor](const Box& box, const Strided& out) { source->read(tensor, box, out); });
}

void ComputedSource::add_by_runs(const TensorInfo& info, std::function<void(int64_t, int64_t, float*)> fill) {
  add(info, [strides = dense_strides(info.shape), fill = std::move(fill)](const Box& box, const Strided& out) {
    const Scratch scratch;
    for_each_tile(box, Scratch::kBytes / sizeof(float), [&](const Box& tile) {
      auto* next = reinterpret_cast<float*>(scratch.data());
      for_each_position(tile.size, tile.size.rank() - 1, [&](const Dims& row) {
        fill(dot(tile.offset, strides) + dot(row, strides), tile.size.back(), next);
        next += tile.size.back();
      });
      copy_box(tile.size, Strided::dense(scratch.data(), DType::f32, tile.size),
               out.from(difference(tile.offset, box.offset)));
    });
  });
}

void ComputedSource::confirm_reads() const {
  for (const auto& source : inner_) source->confirm_reads();
}

}  // namespace mbridge::train
