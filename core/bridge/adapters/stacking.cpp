#include "core/bridge/adapters/stacking.hpp"

namespace mbridge {
namespace {

using Group = std::vector<Stack::Block>;

Stack::Block cut_to_run(Update update, const Run& run, bool is_embedding) {
  const int64_t row = std::max<int64_t>(update.row, run.row);
  const int64_t end = std::min(update.end(), run.row + run.rows);
  update.left = update.left.from(0, row - update.row);
  if (!is_embedding) update.magnitude = update.magnitude.from(0, row - update.row);
  update.row = static_cast<int32_t>(row);
  update.rows = static_cast<int32_t>(end - row);
  const int64_t skipped = (row - run.row) * run.step;
  return {.update = update,
          .left_row = static_cast<int32_t>(run.left_row + skipped),
          .magnitude_row = static_cast<int32_t>(run.magnitude_row + skipped),
          .step = static_cast<int32_t>(run.step)};
}

void trim(const Adapter& adapter, Group& group) {
  const int64_t rank = group[0].update.rank;
  int64_t first = rank;
  int64_t end = 0;
  for (const Stack::Block& block : group) {
    adapter.factors->scan(block.update.left, rank, block.update.rows, [&](const float* values, int64_t, int64_t rows) {
      for (const float* row = values; row < values + rows * rank; row += rank) {
        for (int64_t k = 0; k < first; ++k) first = row[k] != 0 ? k : first;
        for (int64_t k = rank; k > end; --k) end = row[k - 1] != 0 ? k : end;
      }
      return first > 0 || end < rank;
    });
  }
  // DoRA's magnitudes count even where the product is zero.
  if (end == 0 && !adapter.is_dora) return group.clear();
  if (end == 0) std::tie(first, end) = std::pair(0, 1);
  for (Stack::Block& block : group) {
    block.update.left = block.update.left.from(first, 0);
    block.update.right = block.update.right.from(first, 0);
    block.update.rank = static_cast<int32_t>(end - first);
  }
}

}  // namespace

Stack stack_updates(const Adapter& adapter, size_t parameter, int64_t expert, std::span<const Run> runs, bool trims) {
  const Matrix matrix = adapter.matrix(parameter);
  std::vector<Group> groups;
  for (const Run& run : runs) {
    for (const Update& update : adapter.updates_within(parameter, expert, run.row, run.rows)) {
      auto group = std::find_if(groups.begin(), groups.end(),
                                [&](const Group& each) { return each.back().update.right == update.right; });
      if (group == groups.end()) {
        group = std::find_if(groups.begin(), groups.end(), [&](const Group& each) {
          const Update& other = each[0].update;
          return other.rank == update.rank &&
                 adapter.factors->same_values(other.right, update.right, update.rank, matrix.columns);
        });
      }
      (group == groups.end() ? groups.emplace_back() : *group).push_back(cut_to_run(update, run, matrix.is_embedding));
    }
  }
  Stack stack;
  for (Group& group : groups) {
    if (trims) trim(adapter, group);
    if (group.empty()) continue;
    group[0].leads = true;
    for (Stack::Block& block : group) block.first_rank = static_cast<int32_t>(stack.rank);
    stack.blocks.insert(stack.blocks.end(), group.begin(), group.end());
    stack.rank += group[0].update.rank;
  }
  return stack;
}

double usual_scale(const Adapter& adapter) {
  std::map<double, int64_t> rows;
  for (const std::vector<Update>& updates : adapter.updates) {
    for (const Update& update : updates) rows[update.scale] += update.scale != 0 ? update.rows : 0;
  }
  const double scale = std::max_element(rows.begin(), rows.end(), [](const auto& a, const auto& b) {
                         return a.second < b.second;
                       })->first;
  return scale != 0 ? scale : 1;
}

DType factor_dtype(const Adapter& adapter, double scale) {
  std::set<DType> dtypes;
  for (const std::vector<Update>& updates : adapter.updates) {
    for (const Update& update : updates) {
      if (gain_of(update, scale) != 1) return DType::f32;
      for (const Factor& factor : {update.left, update.right, adapter.is_dora ? update.magnitude : update.left})
        dtypes.insert(adapter.checkpoint.stored->tensor(factor.tensor).dtype);
    }
  }
  return dtypes.size() == 1 ? *dtypes.begin() : DType::f32;
}

}  // namespace mbridge
