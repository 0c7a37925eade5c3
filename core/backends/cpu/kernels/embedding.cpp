#include "core/backends/cpu/kernels/shared_ops.hpp"

namespace mbridge::cpu {
namespace {

// A token's row of the table or of its gradient, or none if its id lies in another shard.
Row row_of_token(const ops::Embedding& op, const Tensor& table, int64_t token) {
  const int64_t row = op.ids.at<int32_t>()[token] - op.first_id;
  return row >= 0 && row < table.rows ? Row(table, row) : Row();
}

}  // namespace

template <>
void compute(Context& context, const ops::Embedding& op) {
  for_each_row(context, op.y, [&](int64_t t, int64_t) { Row(op.y, t).assign(row_of_token(op, op.table, t)); });
}

template <>
void compute(Context& context, const ops::EmbeddingBackward& op) {
  for_each_strip(context, op.dy, {}, [&](int64_t, Span rows, Span columns) {
    const Tensor dy = columns_in(op.dy, columns), dtable = columns_in(op.dtable, columns);
    for (int64_t t = rows.begin; t < rows.end; ++t) row_of_token(op.forward, dtable, t).add(Row(dy, t));
  });
}

}  // namespace mbridge::cpu
