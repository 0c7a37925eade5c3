#include "core/graph/image_layout.hpp"

#include "core/base/error.hpp"

namespace mbridge::graph {

ImageLayout::ImageLayout(const Batch& batch, const Description::Images& images) {
  const auto merge = static_cast<int32_t>(images.merge);
  const size_t count = batch.grids.size() / kAxes;
  size_t image = 0;
  auto id = batch.ids.begin();
  for (const int32_t length : batch.lengths) {
    const auto end = id + length;
    for (int32_t position = 0; id != end;) {
      if (*id != images.token || count == 0) {
        positions.push_back({position, position, position});
        merged_rows.push_back(-1);
        ++position, ++id;
        continue;
      }
      if (image == count) fail("the tokens have more placeholders than their {} images fill", count);
      const int32_t frames = batch.grids[kAxes * image], rows = batch.grids[kAxes * image + 1],
                    columns = batch.grids[kAxes * image + 2];
      ++image;
      if (frames != 1) fail("image {} has {} frames, and videos are not supported", image, frames);
      if (rows < 1 || columns < 1 || rows % merge != 0 || columns % merge != 0)
        fail("image {} has {} x {} patches, which do not make squares of {}", image, rows, columns, merge);
      const int64_t across = columns / merge, tokens = rows / merge * across;
      if (tokens > end - id || std::count(id, id + tokens, images.token) != tokens)
        fail("image {} has {} x {} patches, and so needs {} placeholders in a row", image, rows, columns, tokens);
      for (int64_t t = 0; t < tokens; ++t, ++id) {
        const auto row = static_cast<int32_t>(t / across), column = static_cast<int32_t>(t % across);
        positions.push_back({position, position + row, position + column});
        merged_rows.push_back(static_cast<int32_t>(patches.size()) / merge / merge);
        for (int32_t i = 0; i < merge * merge; ++i)
          patches.push_back({{0, row * merge + i / merge, column * merge + i % merge}, rows, columns});
      }
      offsets.push_back(static_cast<int32_t>(patches.size()));
      position += std::max(rows, columns) / merge;
    }
  }
  if (image != count) fail("the tokens have placeholders for {} of their {} images", image, count);
  if (std::ssize(batch.patches) != std::ssize(patches) * images.patch_width) {
    fail("the images have {} values, where the model takes {} patches of {}", batch.patches.size(), patches.size(),
         images.patch_width);
  }
}

}  // namespace mbridge::graph
