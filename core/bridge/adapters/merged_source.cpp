#include "core/bridge/adapters/merged_source.hpp"

#include <cmath>

#include "core/bridge/adapters/merge_kernel.hpp"

namespace mbridge {
namespace {

constexpr int64_t kTileFloats = Scratch::kBytes / sizeof(float) / 2;
constexpr int64_t kPanelFloats = 256 << 10;
constexpr int64_t kWidestPanel = 16 << 10;
constexpr int64_t kTallTileColumns = 64;
constexpr int64_t kRowsPerGain = 256;

// An odd number of cache lines, so that the rows of a tile do not compete for the same places in the cache.
int64_t padded(int64_t columns) { return ((columns + 2 * kRowPadding - 1) / kRowPadding | 1) * kRowPadding; }

// Cuts a box of a matrix along an axis, at `start` and every `width` from there. `visit` gets a part and its cell.
template <class Visit>
void for_each_cell(const Box& box, int axis, int64_t start, int64_t width, const Visit& visit) {
  const int64_t end = box.offset[axis] + box.size[axis];
  for (int64_t cell = start + (box.offset[axis] - start) / width * width; cell < end; cell += width) {
    Box part = box;
    part.offset[axis] = std::max(cell, box.offset[axis]);
    part.size[axis] = std::min(cell + width, end) - part.offset[axis];
    visit(part, cell);
  }
}

}  // namespace

MergedSource::MergedSource(std::shared_ptr<const Adapter> adapter, const std::vector<TensorInfo>& parameters)
    : adapter_(std::move(adapter)), base_(*adapter_->base.parameters), stored_transposed_(base_.tensors().size()) {
  for (const Piece& piece : adapter_->base.description.mapping->pieces) {
    const auto& [hf, ours] = piece.views;
    const int last = piece.size.rank() - 1;
    if (!adapter_->base.checkpoint.is_megatron && last > 0 && hf.axis[last] != hf.origin.rank() - 1)
      stored_transposed_[ours.tensor] = true;
  }
  for (const TensorInfo& parameter : parameters)
    add_tensor(base_.tensor(parameters_.emplace_back(base_.find(parameter.name).value())));
}

void MergedSource::confirm_reads() const {
  base_.confirm_reads();
  adapter_->checkpoint.stored->confirm_reads();
}

void MergedSource::read(size_t tensor, const Box& box, const Strided& out) const {
  const size_t parameter = parameters_[tensor];
  if (adapter_->updates[parameter].empty() || element_count(box.size) == 0) return read_unmerged(parameter, box, out);
  if (box.size.rank() == 2) return read_matrix(parameter, 0, box, out);
  for (int64_t e = 0; e < box.size[0]; ++e) {
    read_matrix(parameter, box.offset[0] + e, {box.offset.without_leading(), box.size.without_leading()},
                {out.from({e, 0, 0}).data, out.dtype, out.strides.without_leading()});
  }
}

void MergedSource::read_unmerged(size_t parameter, const Box& box, const Strided& out) const {
  base_.read(parameter, box, out);
  if (adapter_->replaced[parameter]) adapter_->replacements->read(parameter, box, out);
}

void MergedSource::read_unmerged(size_t parameter, int64_t expert, const Box& box, const Strided& out) const {
  if (base_.tensor(parameter).shape.rank() == 2) return read_unmerged(parameter, box, out);
  read_unmerged(parameter, {box.offset.with_leading(expert), box.size.with_leading(1)},
                {out.data, out.dtype, out.strides.with_leading(0)});
}

void MergedSource::read_matrix(size_t parameter, int64_t expert, const Box& box, const Strided& out) const {
  const auto place_of = [&](const Box& part) { return out.from(difference(part.offset, box.offset)); };
  const TileVisit deliver = [&](const Tile& tile) { copy_box(tile.box.size, tile.elements(), place_of(tile.box)); };
  int64_t row = box.offset[0];
  const auto rows_until = [&](int64_t end) {
    const Box part{{row, box.offset[1]}, {end - row, box.size[1]}};
    row = end;
    return part;
  };
  const auto pass_until = [&](int64_t end) {
    if (end <= row) return;
    const Box part = rows_until(end);
    read_unmerged(parameter, expert, part, place_of(part));
  };
  // A weight that is stored and wanted transposed is summed that way, and never turned.
  const bool flipped = stored_transposed_[parameter] && out.strides[0] < out.strides[1];
  const int64_t end = row + box.size[0];
  for (const Update& update : adapter_->updates_within(parameter, expert, row, box.size[0])) {
    pass_until(update.row);
    const Box part = rows_until(std::min(end, update.end()));
    adapter_->is_dora ? read_dora(parameter, update, part, deliver)
                      : for_each_tile_of_sum(parameter, update, part, deliver, flipped);
  }
  pass_until(end);
}

// Columns are cut into panels at fixed places, so that all threads can share each panel of the right factor.
void MergedSource::for_each_tile_of_sum(size_t parameter, const Update& update, const Box& wanted,
                                        const TileVisit& visit, bool flipped) const {
  // Below, boxes count from the update's first row, and a flipped product is the transposed one.
  const auto turned = [&](const Box& b) {
    return flipped ? Box{{b.offset[1], b.offset[0]}, {b.size[1], b.size[0]}} : b;
  };
  const Box box = turned({difference(wanted.offset, {update.row, 0}), wanted.size});
  const FactorReader& factors = *adapter_->factors;
  const int64_t columns = flipped ? update.rows : base_.tensor(parameter).shape.back();
  const int64_t rank = update.rank;
  const int64_t panel_width = std::clamp(kPanelFloats / rank, kRowPadding, kWidestPanel);
  const Scratch scratch;
  for_each_cell(box, 1, 0, panel_width, [&](const Box& strip, int64_t panel_start) {
    const int64_t width = std::min(panel_width, columns - panel_start);
    const Factor right = (flipped ? update.left : update.right).from(0, panel_start);
    const BlockCache::Block panel =
        panels_.get({right.tensor, right.layer, right.expert, right.first_rank, right.first, rank},
                    rank * padded(width), [&](float* values) {
                      factors.read(right, rank, width, {values, padded(width), 1});
                    });
    // A tile should be a few long runs of the stored weight.
    const bool tall = stored_transposed_[parameter] && !flipped;
    const int64_t tile_columns = tall ? kTallTileColumns : strip.size[1];
    const int64_t stride = padded(tile_columns);
    const int64_t tile_rows = std::max<int64_t>((tall ? 2 : 1) * kTileFloats / stride / 4, 1) * 4;
    const Factor left = (flipped ? update.right : update.left).from(0, strip.offset[0]);
    factors.scan(left, rank, strip.size[0], [&](const float* left_rows, int64_t first, int64_t count) {
      const Box part{{strip.offset[0] + first, strip.offset[1]}, {count, strip.size[1]}};
      for_each_cell(part, 1, part.offset[1], tile_columns, [&](const Box& columns_of_tile, int64_t column) {
        for_each_cell(columns_of_tile, 0, part.offset[0], tile_rows, [&](const Box& cell, int64_t row) {
          Tile tile{turned(cell), reinterpret_cast<float*>(scratch.data()), stride, flipped};
          tile.box.offset[0] += update.row;
          read_unmerged(parameter, update.expert, tile.box, tile.elements());
          add_product({tile.data, stride, left_rows + (row - part.offset[0]) * rank,
                       panel.get() + (column - panel_start), padded(width), cell.size[0], cell.size[1], rank,
                       static_cast<float>(update.scale)});
          visit(tile);
        });
      });
      return true;
    });
  });
}

std::vector<double> MergedSource::norms(size_t parameter, const Update& update, const Box& box, bool of_columns) const {
  std::vector<double> sums(box.size[of_columns ? 1 : 0]);
  for_each_tile_of_sum(parameter, update, box, [&](const Tile& tile) {
    for (int64_t i = 0; i < tile.box.size[0]; ++i) {
      const float* row = tile.data + i * tile.stride;
      if (!of_columns) sums[tile.box.offset[0] - box.offset[0] + i] += sum_of_squares(row, tile.box.size[1]);
      for (int64_t j = 0; of_columns && j < tile.box.size[1]; ++j)
        sums[tile.box.offset[1] + j] += static_cast<double>(row[j]) * row[j];
    }
  });
  for (double& sum : sums) sum = std::sqrt(sum);
  return sums;
}

// Each magnitude over the norm of its row or column. The box holds whole rows.
BlockCache::Block MergedSource::dora_gains(size_t parameter, const Update& update, const Box& box,
                                           bool of_columns) const {
  const int64_t count = box.size[of_columns ? 1 : 0];
  return gains_.get({static_cast<int64_t>(parameter), update.expert, box.offset[0]}, count, [&](float* gains) {
    adapter_->factors->read(update.magnitude.from(0, box.offset[0] - update.row), 1, count, {gains, 1, 1});
    const std::vector<double> lengths = norms(parameter, update, box, of_columns);
    for (int64_t i = 0; i < count; ++i) gains[i] = lengths[i] > 0 ? static_cast<float>(gains[i] / lengths[i]) : 0.F;
  });
}

// Norms take a pass of their own, as a reader may ask for only part of each row.
void MergedSource::read_dora(size_t parameter, const Update& update, const Box& box, const TileVisit& visit) const {
  const Matrix matrix = adapter_->matrix(parameter);
  const int64_t cell_rows = matrix.is_embedding ? update.rows : kRowsPerGain;
  for_each_cell(box, 0, update.row, cell_rows, [&](const Box& part, int64_t first_row) {
    const Box cell{{first_row, 0}, {std::min(cell_rows, update.end() - first_row), matrix.columns}};
    const BlockCache::Block gains = dora_gains(parameter, update, cell, matrix.is_embedding);
    for_each_tile_of_sum(parameter, update, part, [&](const Tile& tile) {
      for (int64_t i = 0; i < tile.box.size[0]; ++i) {
        float* row = tile.data + i * tile.stride;
        if (!matrix.is_embedding) scale_row(row, tile.box.size[1], gains.get()[tile.box.offset[0] - first_row + i]);
        for (int64_t j = 0; matrix.is_embedding && j < tile.box.size[1]; ++j)
          row[j] *= gains.get()[tile.box.offset[1] + j];
      }
      visit(tile);
    });
  });
}

void MergedSource::unmerged_row_norms(size_t parameter, int64_t row, int64_t rows, float* out) const {
  const int64_t columns = base_.tensor(parameter).shape.back();
  std::vector<float> values;
  for_each_tile({{row, 0}, {rows, columns}}, std::max(columns, kTileFloats), [&](const Box& tile) {
    values.resize(element_count(tile.size));
    read_unmerged(parameter, tile, as_strided(values.data(), {columns, 1}));
    for (int64_t i = 0; i < tile.size[0]; ++i)
      *out++ = static_cast<float>(std::sqrt(sum_of_squares(values.data() + i * columns, columns)));
  });
}

}  // namespace mbridge
