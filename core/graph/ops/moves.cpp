#include "core/graph/ops/moves.hpp"

#include <numeric>

#include "core/base/error.hpp"

namespace mbridge::graph {
namespace {

bool has_gaps_in_rows(const Tensor& x) { return x.heads > 1 && x.head_stride != x.width; }

Tensor rows_of(const Tensor& whole, const Group& group, int member) {
  const int64_t each = whole.rows / group.size();
  return whole.slice_rows(member * each, each);
}

Tensor own_rows(const Tensor& whole, const Group& group) { return rows_of(whole, group, group.index); }

// Every member's rows, one after the other.
void gather(Pass& pass, const Group& group, const Tensor& own, const Tensor& all) {
  pass.executor.copy(own, own_rows(all, group));
  pass.runtime.collectives.all_gather(group, all, "the activations of other ranks").wait();
}

// The gradient of that. The sum is made in place, so the memory must not be shared.
void give_sum(Pass& pass, const Group& group, const Array& partial, const Port& port) {
  Array sum = partial;
  if (partial.memory.use_count() > 2) {
    sum = pass.executor.allocate(Extent::of(partial));
    pass.executor.copy(partial, sum);
  }
  pass.runtime.collectives.reduce_scatter(group, sum, "the gradients of activations").wait();
  const Contribution dx(pass.executor, port, /*can_add=*/true);
  pass.executor.run(ops::Add{own_rows(sum, group), dx.adds ? dx.to : Tensor(), dx.to});
}

// The heads that a member of the context-parallel group works on.
Tensor heads_of(const Tensor& x, const Group& group, int member) {
  Tensor part = x.slice_columns(member * x.heads / group.size() * x.head_stride, x.width);
  part.heads = std::max<int64_t>(x.heads / group.size(), 1);
  return part;
}

void swap_row_blocks(Pass& pass, const Tensor& from, const Tensor& to) {
  const Group& group = pass.runtime.placement.context;
  std::vector<Tensor> sent, received;
  for (int i = 0; i < group.size(); ++i) {
    sent.push_back(rows_of(from, group, i));
    received.push_back(rows_of(to, group, i));
  }
  pass.runtime.collectives.all_to_all(group, sent, received, "the heads of other tokens").wait();
}

void spread_heads(Pass& pass, const Tensor& by_tokens, const Tensor& by_heads) {
  const Group& group = pass.runtime.placement.context;
  const Array packed = pass.executor.allocate(Extent::of(by_heads));
  for (int i = 0; i < group.size(); ++i) pass.executor.copy(heads_of(by_tokens, group, i), rows_of(packed, group, i));
  swap_row_blocks(pass, packed, by_heads);
}

// Where several members had one head, theirs are summed.
void collect_heads(Pass& pass, const Tensor& by_heads, const Tensor& by_tokens) {
  const Group& group = pass.runtime.placement.context;
  const Array packed = pass.executor.allocate(Extent::of(by_heads));
  swap_row_blocks(pass, by_heads, packed);
  for (int i = 0; i < group.size(); ++i) {
    const Tensor to = heads_of(by_tokens, group, i);
    const bool adds = i > 0 && heads_of(by_tokens, group, i - 1).data == to.data;
    pass.executor.run(ops::Add{rows_of(packed, group, i), adds ? to : Tensor(), to});
  }
}

}  // namespace

void require_size(const char* what, int64_t found, int64_t expected) {
  if (found != expected) fail("{} is {}, where {} is needed", what, found, expected);
}

void require_alike(const char* what, const Value& a, const Value& b) {
  if (a.rows != b.rows || a.heads != b.heads || a.width != b.width)
    fail("{} are [{}, {}, {}] and [{}, {}, {}]", what, a.rows, a.heads, a.width, b.rows, b.heads, b.width);
}

void require_whole_heads(const Pass& pass, const Value& x) {
  const Placement& placement = pass.runtime.placement;
  if (x.spread == Spread::columns && (x.routing ? placement.expert_tensor : placement.tensor).size() > 1)
    fail("it needs whole rows or heads, and tensor parallelism cuts its input");
}

Value dense(Pass& pass, const Value& x, DType dtype) {
  if (x.dtype == dtype && !has_gaps_in_rows(x) && x.row_stride == x.heads * x.width) return x;
  Value y = pass.result({dtype, x.rows, x.heads, x.width}, x, x.gradient != nullptr);
  pass.executor.copy(x, y);
  pass.on_backward(y, [&pass, dx = x.port()](const Array& dy) { dx.add(pass.executor, dy); });
  return y;
}

Value as_matrix(Pass& pass, const Value& x) {
  const Value rows = x.dtype != pass.runtime.dtype || has_gaps_in_rows(x) ? dense(pass, x, pass.runtime.dtype) : x;
  return rows.viewed(rows.with_heads(1));
}

Array upload_counting(Pass& pass, int64_t count) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return pass.executor.upload(numbers);
}

Value scatter_rows(Pass& pass, const Value& x, const Array& slots, int64_t rows) {
  Value y = pass.result({x.dtype, rows, 1, x.width}, x, x.gradient != nullptr);
  pass.executor.run(ops::Dispatch{x, slots, y});
  pass.on_backward(y, [&pass, slots, port = x.port()](const Array& dy) {
    Contribution dx(pass.executor, port);
    pass.executor.run(ops::Combine{.rows = dy, .slots = slots, .y = dx.to});
    dx.commit();
  });
  if (pass.runtime.recompute == Recompute::selective) {
    y.remake = [&pass, slots, saved = x.saved(), extent = Extent::of(y)] {
      const Array input = saved();
      Array again = pass.executor.allocate(extent);
      pass.executor.run(ops::Dispatch{input, slots, again});
      return again;
    };
  }
  return y;
}

Value sum_rows(Pass& pass, const Value& rows, const Array& slots) {
  Value y = pass.result({rows.dtype, slots.rows, 1, rows.width}, rows, rows.gradient != nullptr);
  pass.executor.run(ops::Combine{.rows = rows, .slots = slots, .y = y});
  pass.on_backward(y, [&pass, slots, port = rows.port()](const Array& dy) {
    Contribution drows(pass.executor, port);
    pass.executor.run(ops::Dispatch{dy, slots, drows.to});
    drows.commit();
  });
  return y;
}

// The backward pass gathers again, so that a rank keeps only its own tokens.
Value gather_rows(Pass& pass, const Value& x, const Group& group) {
  if (group.size() == 1) return x;
  Value y = pass.result({x.dtype, x.rows * group.size(), x.heads, x.width}, x, x.gradient != nullptr);
  y.spread = Spread::whole;
  gather(pass, group, x, y);
  pass.on_backward(y, [&pass, &group, port = x.port()](const Array& dy) { give_sum(pass, group, dy, port); });
  y.remake = [&pass, &group, saved = x.saved(), extent = Extent::of(y)] {
    const Array own = saved();
    Array all = pass.executor.allocate(extent);
    gather(pass, group, own, all);
    return all;
  };
  return y;
}

Value gather_tokens(Pass& pass, const Value& x) {
  return x.spread == Spread::tokens ? gather_rows(pass, x, pass.runtime.placement.tensor) : x;
}

Value sum_and_share_tokens(Pass& pass, const Value& partial, const Node* with_bias) {
  const Group& group = pass.runtime.placement.tensor;
  pass.runtime.collectives.reduce_scatter(group, partial, "the partial sums of other ranks").wait();
  const Tensor own = own_rows(partial, group);
  Tensor bias = with_bias != nullptr ? pass.weight(*with_bias, 1) : Tensor();
  bias.rows = own.rows;
  bias.row_stride = 0;
  Value y = pass.result(Extent::of(own), {}, partial.gradient != nullptr);
  pass.executor.run(ops::Add{own, bias, y});
  pass.on_backward(y, [&pass, &group, with_bias, port = partial.port()](const Array& dy) {
    if (const Tensor dbias = with_bias != nullptr ? pass.gradient(*with_bias, 1) : Tensor())
      pass.executor.run(ops::SumRows{dy, {}, dbias});
    const Array all = pass.executor.allocate(Extent::of(port.view));
    gather(pass, group, dy, all);
    port.add(pass.executor, all);
  });
  return y;
}

Value gather_columns(Pass& pass, const Value& x, const Group& group) {
  const Extent stacked{x.dtype, x.rows * group.size(), 1, x.width};
  Value y = pass.result({x.dtype, x.rows, 1, x.width * group.size()}, x, x.gradient != nullptr);
  const Array all = pass.executor.allocate(stacked);
  gather(pass, group, x, all);
  for (int i = 0; i < group.size(); ++i)
    pass.executor.copy(rows_of(all, group, i), y.slice_columns(i * x.width, x.width));
  pass.on_backward(y, [&pass, group, stacked, port = x.port()](const Array& dy) {
    const Array parts = pass.executor.allocate(stacked);
    for (int i = 0; i < group.size(); ++i)
      pass.executor.copy(dy.slice_columns(i * stacked.width, stacked.width), rows_of(parts, group, i));
    give_sum(pass, group, parts, port);
  });
  return y;
}

Value trade_tokens_for_heads(Pass& pass, const Value& x) {
  const Group& group = pass.runtime.placement.context;
  if (group.size() == 1) return x;
  if (x.heads % group.size() != 0 && group.size() % x.heads != 0)
    fail("{} context-parallel ranks cannot share the {} heads that each has", group.size(), x.heads);
  Value y =
      pass.result({x.dtype, x.rows * group.size(), heads_of(x, group, 0).heads, x.width}, x, x.gradient != nullptr);
  spread_heads(pass, x, y);
  pass.on_backward(y, [&pass, port = x.port()](const Array& dy) {
    Contribution dx(pass.executor, port);
    collect_heads(pass, dy, dx.to);
    dx.commit();
  });
  return y;
}

Value trade_heads_for_tokens(Pass& pass, const Value& x) {
  const Group& group = pass.runtime.placement.context;
  if (group.size() == 1) return x;
  Value y = pass.result({x.dtype, x.rows / group.size(), x.heads * group.size(), x.width}, x, x.gradient != nullptr);
  collect_heads(pass, x, y);
  pass.on_backward(y, [&pass, port = x.port()](const Array& dy) {
    const Array dx = pass.executor.allocate(Extent::of(port.view));
    spread_heads(pass, dy, dx);
    port.add(pass.executor, dx);
  });
  return y;
}

}  // namespace mbridge::graph
