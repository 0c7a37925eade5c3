#include "core/bridge/comparison.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <mutex>

#include "core/base/interrupt.hpp"
#include "core/base/memory.hpp"
#include "core/base/threads.hpp"
#include "core/io/file.hpp"
#include "core/io/progress.hpp"
#include "core/precision/vector_kernels.hpp"

namespace mbridge {
namespace {

// Adds the sum of the differences to `mean`.
void accumulate(const std::byte* first, const std::byte* second, DType dtype, int64_t count, TensorDifference& total) {
  constexpr int64_t kBlock = 2048;
  const int element = size_of(dtype);
  std::array<std::array<float, kBlock>, 2> values{};
  for (int64_t start = 0; start < count; start += kBlock) {
    const int64_t block = std::min(kBlock, count - start);
    const std::array sides{first + start * element, second + start * element};
    if (std::memcmp(sides[0], sides[1], block * element) == 0) continue;
    if (!is_plain_float(dtype)) {
      for (int64_t i = 0; i < block; ++i)
        total.differing += std::memcmp(sides[0] + i * element, sides[1] + i * element, element) != 0 ? 1 : 0;
      total.largest = total.mean = NAN;  // codes have no distance
      continue;
    }
    for (const int side : {0, 1})
      cast_run(sides[side], dtype, reinterpret_cast<std::byte*>(values[side].data()), DType::f32, block);
    for (int64_t i = 0; i < block; ++i) {
      if (std::bit_cast<uint32_t>(values[0][i]) == std::bit_cast<uint32_t>(values[1][i])) continue;
      const double gap = std::abs(double{values[0][i]} - values[1][i]);
      const double distance = std::isnan(gap) ? INFINITY : gap;
      ++total.differing;
      total.largest = std::max(total.largest, distance);
      total.mean += distance;
    }
  }
}

}  // namespace

std::string TensorDifference::describe() const {
  if (!problem.empty()) return name + " " + problem;
  return fmt::format("{}: {} of {} elements differ, by at most {:.3g} and {:.3g} on average", name, differing, elements,
                     largest, mean);
}

Comparison compare_pairs(const Source& first, const Source& second, const std::vector<std::pair<size_t, size_t>>& pairs,
                         const CompareOptions& options) {
  const auto common_dtype = [&](size_t pair) {
    const DType dtype = second.tensor(pairs[pair].second).dtype;
    return options.in_second_dtype || first.tensor(pairs[pair].first).dtype == dtype ? dtype : DType::f32;
  };
  const int64_t buffer_bytes = std::min<uint64_t>(room_for_buffers() / options.threads / 2, 4 << 20) / 8 * 8;
  Comparison result{.tensors = pairs.size()};
  std::vector<int64_t> first_tiles{0};
  for (size_t pair = 0; pair < pairs.size(); ++pair) {
    const int64_t bytes = element_count(first.tensor(pairs[pair].first).shape) * size_of(common_dtype(pair));
    first_tiles.push_back(first_tiles.back() + (bytes + buffer_bytes - 1) / buffer_bytes);
    result.bytes += bytes;
  }

  std::deque<AlignedBuffer> buffers;
  for (int i = 0; i < 2 * options.threads; ++i) buffers.emplace_back(buffer_bytes);
  Progress progress("compare", result.bytes, options.show_progress);
  std::mutex mutex;
  std::map<size_t, TensorDifference> found;
  parallel_for(first_tiles.back(), options.threads, [&](size_t tile, int worker) {
    throw_if_interrupted();
    const size_t pair = std::upper_bound(first_tiles.begin(), first_tiles.end(), tile) - first_tiles.begin() - 1;
    const TensorInfo& tensor = first.tensor(pairs[pair].first);
    const DType dtype = common_dtype(pair);
    const int64_t begin = (static_cast<int64_t>(tile) - first_tiles[pair]) * buffer_bytes / size_of(dtype);
    const int64_t end = std::min(begin + buffer_bytes / size_of(dtype), element_count(tensor.shape));
    std::byte* ours = buffers[2 * worker].data();
    std::byte* theirs = buffers[2 * worker + 1].data();
    TensorDifference part;
    for_each_run(Box::whole(tensor.shape), begin, end, [&](const Box& run) {
      first.read(pairs[pair].first, run, Strided::dense(ours, dtype, run.size));
      second.read(pairs[pair].second, run, Strided::dense(theirs, dtype, run.size));
      accumulate(ours, theirs, dtype, element_count(run.size), part);
    });
    progress.advance((end - begin) * size_of(dtype));
    if (part.differing == 0) return;
    const std::lock_guard lock(mutex);
    TensorDifference& total =
        found.try_emplace(pair, TensorDifference{.name = tensor.name, .elements = element_count(tensor.shape)})
            .first->second;
    total.differing += part.differing;
    total.largest = std::max(part.largest, total.largest);
    total.mean += part.mean / static_cast<double>(total.elements);
  });
  first.confirm_reads();
  second.confirm_reads();
  for (auto& [pair, difference] : found) result.differences.push_back(std::move(difference));
  return result;
}

Comparison compare_sources(const Source& first, const Source& second, const CompareOptions& options) {
  std::vector<TensorDifference> unpaired;
  std::vector<std::pair<size_t, size_t>> pairs;
  for (size_t i = 0; i < first.tensors().size(); ++i) {
    const TensorInfo& ours = first.tensor(i);
    const std::optional<size_t> match = second.find(ours.name);
    if (!match) {
      unpaired.push_back({ours.name, "is only in " + first.origin(i)});
      continue;
    }
    const TensorInfo& theirs = second.tensor(*match);
    if (ours.shape == theirs.shape &&
        (ours.dtype == theirs.dtype || (is_plain_float(ours.dtype) && is_plain_float(theirs.dtype)))) {
      pairs.emplace_back(i, *match);
    } else {
      unpaired.push_back({ours.name, fmt::format("is {} {} in {}, but {} {} in {}", name_of(ours.dtype),
                                                 to_string(ours.shape), first.origin(i), name_of(theirs.dtype),
                                                 to_string(theirs.shape), second.origin(*match))});
    }
  }
  for (size_t i = 0; i < second.tensors().size(); ++i) {
    if (!first.find(second.tensor(i).name))
      unpaired.push_back({second.tensor(i).name, "is only in " + second.origin(i)});
  }
  Comparison result = compare_pairs(first, second, pairs, options);
  result.differences.insert(result.differences.begin(), unpaired.begin(), unpaired.end());
  return result;
}

bool fits_exactly(const Source& source, size_t tensor, DType dtype) {
  const TensorInfo& info = source.tensor(tensor);
  const Scratch wide;
  const Scratch narrow;
  const Scratch back;
  bool fits = true;
  for_each_tile(Box::whole(info.shape), Scratch::kBytes / size_of(info.dtype), [&](const Box& tile) {
    if (!fits) return;
    const int64_t count = element_count(tile.size);
    source.read(tensor, tile, Strided::dense(wide.data(), info.dtype, tile.size));
    cast_run(wide.data(), info.dtype, narrow.data(), dtype, count);
    cast_run(narrow.data(), dtype, back.data(), info.dtype, count);
    fits = std::memcmp(wide.data(), back.data(), count * size_of(info.dtype)) == 0;
  });
  return fits;
}

}  // namespace mbridge
