// Views, joins and sums.
#include <numeric>

#include "core/base/error.hpp"
#include "core/graph/ops/moves.hpp"

namespace mbridge::graph {

Value run_section(Pass& /*pass*/, const Node& node, Inputs inputs) {
  const Value& x = inputs[0];
  const int64_t first = node.count("first", 0), count = node.count("count");
  if (first + count > std::ssize(x.sections)) fail("its input has only {} sections", x.sections.size());
  const auto begin = x.sections.begin() + first;
  Value y = x.viewed(x.slice_columns(std::accumulate(x.sections.begin(), begin, int64_t{0}),
                                     std::accumulate(begin, begin + count, int64_t{0})));
  y.sections.assign(begin, begin + count);
  return y;
}

Value run_heads(Pass& pass, const Node& node, Inputs inputs) {
  const int64_t width = node.count("width");
  Value x = as_matrix(pass, inputs[0]);
  const bool is_cut = x.spread == Spread::columns || x.spread == Spread::heads;
  // With more ranks than heads, those that share a head put it together.
  const Group& tensor = pass.runtime.placement.tensor;
  if (is_cut && !x.routing && x.width < width && width % x.width == 0 && tensor.size() % (width / x.width) == 0)
    x = gather_columns(pass, x, tensor.block(static_cast<int>(width / x.width)));
  if (x.width % width != 0) fail("{} columns on a rank do not make heads of {}", x.width, width);
  Value y = x.viewed(x.with_heads(x.width / width));
  if (is_cut) y.spread = Spread::heads;
  return y;
}

Value run_columns(Pass& pass, const Node& node, Inputs inputs) {
  const Value& x = inputs[0];
  require_whole_heads(pass, x);
  const int64_t first = node.count("first", 0), count = node.count("count");
  if (first + count > x.width) fail("its input has only {} columns", x.width);
  return x.viewed(x.slice_columns(first, count));
}

Value run_join(Pass& pass, const Node& /*node*/, Inputs inputs) {
  const Value& a = inputs[0];
  const Value b = a.spread == Spread::tokens ? inputs[1] : gather_tokens(pass, inputs[1]);
  require_whole_heads(pass, a);
  require_whole_heads(pass, b);
  require_size("the second input's number of rows", b.rows, a.rows);
  if (b.heads != 1) require_size("the second input's number of heads", b.heads, a.heads);
  Value y = pass.result({pass.runtime.dtype, a.rows, a.heads, a.width + b.width}, a, a.gradient || b.gradient);
  Tensor repeated = b;
  if (b.heads != a.heads) repeated = {b.data, b.dtype, b.rows, a.heads, b.width, b.row_stride, 0};
  pass.executor.copy(a, y.slice_columns(0, a.width));
  pass.executor.copy(repeated, y.slice_columns(a.width, b.width));
  pass.on_backward(y, [&pass, da = a.port(), db = b.port()](const Array& dy) {
    da.add(pass.executor, dy.view(dy.slice_columns(0, da.view.width)));
    const Array second = dy.view(dy.slice_columns(da.view.width, db.view.width));
    if (!db || db.view.heads == dy.heads) return db.add(pass.executor, second);
    Contribution sum(pass.executor, db);
    pass.executor.run(ops::SumHeads{second, sum.to});
    sum.commit();
  });
  return y;
}

Value run_add(Pass& pass, const Node& node, Inputs inputs) {
  const Value &a = inputs[0], &b = inputs[1];
  require_alike("its inputs", a, b);
  const DType dtype = node.flag("float32") ? DType::f32 : pass.runtime.dtype;
  Value y = pass.result({dtype, a.rows, a.heads, a.width}, a, a.gradient || b.gradient);
  pass.executor.run(ops::Add{a, b, y});
  pass.on_backward(y, [&pass, da = a.port(), db = b.port()](const Array& dy) {
    da.add(pass.executor, dy);
    db.add(pass.executor, dy);
  });
  return y;
}

}  // namespace mbridge::graph
