#include "core/bridge/quantised/measurement.hpp"

#include "core/base/interrupt.hpp"
#include "core/base/threads.hpp"
#include "core/precision/vector_kernels.hpp"

namespace mbridge::quantised {
namespace {

constexpr int64_t kBatchElements = 64 << 20;
constexpr size_t kRememberedBlocks = 4 << 20;  // older batches are measured again if they are needed again
constexpr int kMostThreads = 16;

// An import may have decoded to any dtype, so each rounding of the original counts as the original.
void mark_untouched(const Target& target, const Box& tile, const Values& values, uint8_t* untouched) {
  const Segments segments = target.packing.segments(tile);
  const Scratch scratch;
  target.original_reader().decode(tile, {scratch.data(), DType::f32, segments.columns});
  const auto* exact = reinterpret_cast<const float*>(scratch.data());
  find_matches(values, exact, segments, untouched);
  if (values.dtype == DType::bf16) return;
  std::byte* halves = scratch.data() + kTileElements * sizeof(float);
  cast_run(scratch.data(), DType::f32, halves, DType::f16, element_count(tile.size));
  cast_run(halves, DType::f16, scratch.data(), DType::f32, element_count(tile.size));
  find_matches(values, exact, segments, untouched);
}

size_t surveyed_blocks(const Target& target) {
  return target.has_small_blocks() ? 1 : element_count(target.packing.blocks_of(target.packing.whole()).size);
}

void add_tile(const Target& target, const Box& tile, const Measurement& part, Measurement& total) {
  const Packing& packing = target.packing;
  const Dims strides = dense_strides(packing.blocks_of(packing.whole()).size);
  const Box blocks = packing.blocks_of(tile);
  size_t segment = 0;
  for (int64_t row = tile.offset[1]; row < tile.offset[1] + tile.size[1]; ++row) {
    const int64_t first = dot({tile.offset[0], row / packing.scheme().rows, blocks.offset[2]}, strides);
    for (int64_t block = first; block < first + blocks.size[2]; ++block, ++segment) {
      total.peaks[block] = std::max(total.peaks[block], part.peaks[segment]);
      total.untouched[block] &= part.untouched[segment];
    }
  }
}

void require_finite(const Target& target, const std::vector<float>& peaks) {
  // Larger values could round up to infinity.
  if (std::all_of(peaks.begin(), peaks.end(), [](float peak) { return peak <= 0x1p127F; })) return;
  fail("{} in {} holds a NaN, an infinity or a value near one, and cannot be quantised. Did the training diverge?",
       target.name(), target.values->origin(target.tensor));
}

float peak_of(const Target& target, const Box& tile, const Values& values) {
  const int64_t count = element_count(tile.size);
  std::vector<float> peak(1);
  find_peaks(values, {1, count, count}, peak.data());
  require_finite(target, peak);
  return peak[0];
}

}  // namespace

Values Target::load(const Box& tile, const Scratch& scratch) const {
  const DType dtype = values->tensor(tensor).dtype == DType::bf16 ? DType::bf16 : DType::f32;
  Box box = packing.with_own_axes(tile);
  Strided out = Strided::dense(scratch.data(), dtype, box.size);
  if (packing.encoding.transposed) {
    box = {with_last_two_swapped(box.offset), with_last_two_swapped(box.size)};
    out.strides = with_last_two_swapped(out.strides);
  }
  values->read(tensor, box, out);
  return {scratch.data(), dtype, tile.size[2]};
}

Measurement measure(const Target& target, const Box& tile, const Values& values) {
  const Segments segments = target.packing.segments(tile);
  Measurement result{std::vector<float>(segments.count()), std::vector<uint8_t>(segments.count())};
  find_peaks(values, segments, result.peaks.data());
  require_finite(target, result.peaks);
  if (target.original != nullptr) mark_untouched(target, tile, values, result.untouched.data());
  return result;
}

std::shared_ptr<const Measurement> Surveyor::survey(size_t target) {
  std::shared_ptr<const Batch> batch = find(target);
  if (!batch) {
    const std::lock_guard one_at_a_time(running_);
    if (batch = find(target); !batch) {
      batch = run(target);
      const std::lock_guard lock(finding_);
      for (; recent_blocks_ > kRememberedBlocks; recent_.pop_back()) recent_blocks_ -= recent_.back()->blocks;
      recent_.push_front(batch);
      recent_blocks_ += batch->blocks;
    }
  }
  return {batch, &batch->results[target - batch->first]};
}

std::shared_ptr<const Surveyor::Batch> Surveyor::find(size_t target) {
  const std::lock_guard lock(finding_);
  for (const auto& batch : recent_) {
    if (target >= batch->first && target - batch->first < batch->results.size()) return batch;
  }
  return nullptr;
}

std::shared_ptr<const Surveyor::Batch> Surveyor::run(size_t target) {
  if (batch_starts_.empty()) {
    int64_t filled = kBatchElements;
    for (size_t i = 0; i < targets_.size(); filled += element_count(targets_[i++].packing.shape)) {
      if (batches_ && filled < kBatchElements) continue;
      batch_starts_.push_back(i);
      filled = 0;
    }
    batch_starts_.push_back(targets_.size());
  }
  const auto next = std::upper_bound(batch_starts_.begin(), batch_starts_.end(), target);
  const auto batch = std::make_shared<Batch>(Batch{*(next - 1)});
  std::vector<std::pair<size_t, Box>> tiles;
  for (size_t i = batch->first; i < *next; ++i) {
    const Target& each = targets_[i];
    const size_t blocks = surveyed_blocks(each);
    batch->results.push_back({std::vector<float>(blocks), std::vector<uint8_t>(blocks, 1)});
    batch->blocks += blocks;
    if (each.has_small_blocks() && !each.packing.has_outer()) continue;
    each.packing.for_each_tile(each.packing.whole(), each.tall, [&](const Box& tile) { tiles.emplace_back(i, tile); });
  }
  std::mutex adding;
  parallel_for(tiles.size(), std::min(threads_, kMostThreads), [&](size_t index, int /*worker*/) {
    throw_if_interrupted();
    const Target& each = targets_[tiles[index].first];
    const Box& tile = tiles[index].second;
    Measurement& total = batch->results[tiles[index].first - batch->first];
    const Scratch scratch;
    const Values values = each.load(tile, scratch);
    if (each.has_small_blocks()) {
      const float peak = peak_of(each, tile, values);
      const std::lock_guard lock(adding);
      total.peaks[0] = std::max(total.peaks[0], peak);
    } else {
      const Measurement part = measure(each, tile, values);
      const std::lock_guard lock(adding);
      add_tile(each, tile, part, total);
    }
  });
  return batch;
}

}  // namespace mbridge::quantised
