#include "core/graph/delayed_scales.hpp"

#include <algorithm>

namespace mbridge::graph {
namespace {

// A row of the table is a scale and its history. Rows start on 16 bytes, where cuBLASLt wants a scale.
constexpr int64_t kUsed = 1 + DelayedScales::kHistory, kRow = kUsed + 3;

}  // namespace

DelayedScales::DelayedScales(std::vector<std::string> matrices, const Group& stage, Executor& executor)
    : matrices_(std::move(matrices)), stage_(stage), executor_(executor) {
  std::sort(matrices_.begin(), matrices_.end());
  const int64_t rows = kOperands * count();
  table_ = executor.keep("scales", {DType::f32, rows, 1, kRow}, [rows](std::byte* out) {
    for (int64_t i = 0; i < rows * kRow; ++i) reinterpret_cast<float*>(out)[i] = i % kRow == 0 ? 1 : 0;
  });
  column_ = executor.keep("scales", {DType::f32, rows, 1, 1});
}

Codes::Delay DelayedScales::of(const std::string& matrix, Operand operand) const {
  const int64_t index = std::lower_bound(matrices_.begin(), matrices_.end(), matrix) - matrices_.begin();
  const Tensor row = executor_[table_].slice_rows(static_cast<int64_t>(operand) * count() + index, 1);
  return {row.slice_columns(0, 1), row.slice_columns(1, kHistory), is_known_};
}

void DelayedScales::agree(Collectives& collectives) {
  if (stage_.size() == 1) return;
  const Tensor column = executor_[column_], latest = executor_[table_].slice_columns(1, 1);
  std::vector<double> magnitudes(column.rows);
  executor_.copy(latest, column);
  executor_.read(column, [&](const std::byte* values) {
    std::copy_n(reinterpret_cast<const float*>(values), column.rows, magnitudes.begin());
  });
  executor_.synchronize();
  collectives.max_on_host(stage_, magnitudes, "the magnitudes for FP8 scales");
  executor_.write(
      column, [&](std::byte* out) { std::copy(magnitudes.begin(), magnitudes.end(), reinterpret_cast<float*>(out)); });
  executor_.copy(column, latest);
}

void DelayedScales::end_step(Collectives& collectives) {
  agree(collectives);
  const Tensor table = executor_[table_], column = executor_[column_];
  executor_.copy(table.slice_columns(0, 1), column);
  for (const Operand operand : {Operand::input, Operand::weight, Operand::gradient}) {
    const int64_t first = static_cast<int64_t>(operand) * count();
    executor_.run(ops::UpdateScales{table.slice_rows(first, count()).slice_columns(1, kHistory),
                                    Tensor::dense(column.slice_rows(first, 1).data, DType::f32, 1, 1, count()),
                                    operand == Operand::gradient ? DType::f8_e5m2 : DType::f8_e4m3});
  }
  executor_.copy(column, table.slice_columns(0, 1));
  is_known_ = !executor_.planning();
}

void DelayedScales::drop_latest() {
  const Tensor column = executor_[column_];
  executor_.zero(column);
  executor_.copy(column, executor_[table_].slice_columns(1, 1));
}

DelayedScales::State DelayedScales::save() {
  State state;
  if (!is_known_) return state;
  executor_.read(executor_[table_], [&](const std::byte* values) {
    for (int64_t row = 0; row < kOperands * count(); ++row) {
      const float* first = reinterpret_cast<const float*>(values) + row * kRow;
      std::vector<float>& own = state[matrices_[row % count()]];
      own.insert(own.end(), first, first + kUsed);
    }
  });
  executor_.synchronize();
  return state;
}

void DelayedScales::load(const State& state) {
  executor_.write(executor_[table_], [&](std::byte* out) {
    for (int64_t row = 0; row < kOperands * count(); ++row)
      std::copy_n(state.at(matrices_[row % count()]).begin() + row / count() * kUsed, kUsed,
                  reinterpret_cast<float*>(out) + row * kRow);
  });
  is_known_ = true;
}

}  // namespace mbridge::graph
