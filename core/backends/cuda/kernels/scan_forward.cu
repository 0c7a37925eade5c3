#include "core/backends/cuda/kernels/scan.hpp"

namespace mbridge::cuda {
namespace scan {
namespace {

// Blocks are (chunk, head), with a thread for each token. Tokens past the end take steps of size zero.
struct StepKernel {
  static constexpr int max_threads = 64;
  using Shared = Vector<float, max_threads>;
  Plan plan;

  MBRIDGE_DEVICE void operator()(Shared& log_decays) const {
    const ops::Scan& op = plan.op;
    const int64_t chunk = block_index().x, head = block_index().y;
    const Span tokens = plan.tokens_of(chunk);
    const int64_t begin = tokens.begin;
    const int i = thread_index();
    const auto first_of = [&](int token) {
      if (plan.by_document) return -1;
      return static_cast<int>(span_of(op.documents, lesser(begin + token, op.x.rows - 1)).begin - begin);
    };
    float size = 0;
    if (begin + i < tokens.end) {
      size = softplus(raw_step(op, begin + i, head));
      size = size < op.least_step ? op.least_step : size > op.greatest_step ? op.greatest_step : size;
    }
    log_decays[i] = size * rate_of(op, head);
    sync_block();
    float so_far = 0, after = 0;
    for (int j = 0; j < plan.length; ++j) {
      so_far += j <= i ? log_decays[j] : 0;
      after += j <= i ? 0 : log_decays[j];
    }
    const int first = first_of(i);
    plan.steps_of(head, chunk)[i] = {size, so_far, first < 0 ? expf(so_far) : 0,
                                     i >= first_of(plan.length - 1) ? expf(after) : 0};
    if (head == 0) plan.firsts[chunk * plan.length + i] = first;
  }
};

// Carries a piece of one state along a chain. Blocks are (chain and piece, part, sweep).
// The turns depend on each other, so each waits at one barrier only: while it multiplies its own chunk, it weights the
// next and loads the ones after that.
template <class Access>
struct StateKernel {
  static constexpr int max_threads = tile_threads, resident_blocks = 2;
  static constexpr int length = chunk_tokens<Access>, piece = 64, pieces = state_width / piece, stages = 4;
  struct Stage {
    Tile<Access, length, part_width> left;
    Tile<Access, length, piece> right;
    ChunkSteps<length> steps;
  };
  struct Shared {
    Stage stage[stages];
    Tile<Access, part_width, piece> state[2];
  };
  Plan plan;
  Sweep sweeps[2];

  MBRIDGE_DEVICE void operator()(Shared& s) const {
    const bool backwards = block_index().z == 1;
    const Sweep& sweep = sweeps[block_index().z];
    const Tensor left = sweep.left, right = sweep.right;
    const auto index = static_cast<int>(block_index().x / pieces);
    const Chain chain = plan.chain(index);
    const Tensor states = backwards ? plan.dstates : plan.states;
    const auto part = static_cast<int>(block_index().y);
    const Place in_left = plan.corner({}, part),
                in_right{0, part / plan.parts_per_group, block_index().x % pieces * piece};
    const auto chunk_at = [&](int turn) { return chain.first_chunk + (backwards ? chain.chunks - 1 - turn : turn); };
    const auto start_loading = [&](int turn) {
      if (turn < chain.chunks) {
        Stage& in = s.stage[turn % stages];
        const Span tokens = plan.tokens_of(chain, chunk_at(turn));
        in.left.start_loading(until(tokens, left), {tokens.begin, in_left.head, in_left.column});
        in.right.start_loading(until(tokens, right), {tokens.begin, in_right.head, in_right.column});
        in.steps.start_loading(plan, in_left.head, chunk_at(turn));
      }
      end_copy_batch();
    };
    const auto apply_weights = [&](Stage& in) {
      in.left.each_pack([&](int row, int column) {
        const Step step = in.steps[row];
        const float weight = backwards ? step.from_entry : step.size * step.to_exit;
        const Pack<> values = Access::widen(typename Access::template Raw<>(in.left.raw(row, column)));
        in.left.set(row, column, make_pack([&](int i) { return weight * values[i]; }));
      });
    };

    for (int turn = 0; turn < stages - 1; ++turn) start_loading(turn);
    finish_copies<stages - 2>();
    sync_block();
    apply_weights(s.stage[0]);
    Accumulator<part_width, piece> state;
    const auto each_stored = [&](const Tensor& stored, auto visit) {
      if (!stored) return;
      state.each([&](auto cell) {
        const int64_t row = in_left.column + cell.row, column = in_right.column + cell.column;
        if (row >= left.width || column >= stored.width) return;
        visit(state[cell], *stored.at<float>(index, in_left.head * left.width + row, column));
      });
    };
    each_stored(sweep.start, [](float& own, const float& stored) { own = stored; });
    for (int turn = 0; turn < chain.chunks; ++turn) {
      state.fill(s.state[turn % 2], [&](auto cell) { return state[cell]; });
      finish_copies<stages - 3>();
      sync_block();
      start_loading(turn + stages - 1);
      const Stage& in = s.stage[turn % stages];
      const float pass = in.steps[length - 1].from_entry;
      state.each([&](auto cell) { state[cell] *= pass; });
      state.add_product(transposed(in.left), as_is(in.right));
      s.state[turn % 2].store(states, plan.state_corner(chunk_at(turn), part, in_right.column));
      if (turn + 1 < chain.chunks) apply_weights(s.stage[(turn + 1) % stages]);
    }
    each_stored(sweep.end, [](const float& own, float& stored) { stored = own; });
  }
};

// Blocks are (chunk, group), and take the group's heads in turn, since they share c b^T.
template <class Access>
struct OutputKernel {
  static constexpr int max_threads = tile_threads, resident_blocks = 2, length = chunk_tokens<Access>;
  struct Shared {
    Tile<Access, length, state_width> b, c;
    Tile<Access, part_width, state_width> state;
    Tile<Access, length, part_width> x[2], y;
    Tile<Access, length, length> mix;
    ChunkSteps<length> steps;
  };
  Plan plan;

  MBRIDGE_DEVICE void operator()(Shared& s) const {
    const ops::Scan& op = plan.op;
    const int64_t chunk = block_index().x, group = block_index().y;
    const Span tokens = plan.tokens_of(chunk);
    const int first = static_cast<int>(group) * plan.parts_per_group, end = first + plan.parts_per_group;
    const auto start_loading = [&](int part) {
      s.x[part % 2].start_loading(until(tokens, op.x), plan.corner(tokens, part));
      s.state.start_loading(plan.states, plan.state_corner(chunk, part));
      s.steps.start_loading(plan, part / plan.parts_per_head, chunk);
    };
    s.b.start_loading(until(tokens, op.b), {tokens.begin, group, 0});
    s.c.start_loading(until(tokens, op.c), {tokens.begin, group, 0});
    start_loading(first);
    await_tiles();
    Accumulator<length, length> overlap;
    overlap.add_product(as_is(s.c), transposed(s.b));
    for (int part = first; part < end; ++part) {
      const float skip = plan.skip_of(part);
      overlap.fill(s.mix, [&](auto cell) {
        return overlap[cell] * s.steps.decay(cell.row, cell.column) * s.steps[cell.column].size;
      });
      Accumulator<length, part_width> y;
      y.add_product(as_is(s.c), transposed(s.state));
      y.each([&](auto cell) {
        y[cell] = y[cell] * s.steps[cell.row].from_entry + skip * s.x[part % 2](cell.row, cell.column);
      });
      sync_block();
      if (part + 1 < end) start_loading(part + 1);
      y.add_product(as_is(s.mix), as_is(s.x[part % 2]));
      y.fill(s.y, [&](auto cell) { return y[cell]; });
      await_tiles();
      s.y.store(until(tokens, op.y), plan.corner(tokens, part));
    }
  }
};

template <class Access>
void run(Context& context, const ops::Scan& op) {
  const Plan plan = prepare_states<Access>(context, op, {});
  launch(context, {{plan.chunks, op.b.heads}}, OutputKernel<Access>{plan});
}

}  // namespace

template <class Access>
Plan prepare_states(Context& context, const ops::Scan& op, const Sweep& backward) {
  if (op.x.heads % op.b.heads != 0) fail("{} heads of a scan cannot share {} groups", op.x.heads, op.b.heads);
  if (!Access::whole_packs) context.note("scalar access");
  constexpr int length = chunk_tokens<Access>;
  bool by_document = false;
  for (const Tensor& state : {op.initial_state, op.final_state, backward.start, backward.end}) {
    if (state && state.dtype != DType::f32) fail("a scan's states are float32, not {}", name_of(state.dtype));
    by_document = by_document || state;
  }
  const int64_t chains = by_document ? op.documents.count() : 1;
  const int64_t chunks = by_document ? op.x.rows / length + chains : ceil_div(op.x.rows, length);
  Plan plan{op, by_document, static_cast<int>(chunks), length, static_cast<int>(ceil_div(op.x.width, part_width))};
  plan.parts = static_cast<int>(op.x.heads) * plan.parts_per_head;
  plan.parts_per_group = plan.parts / static_cast<int>(op.b.heads);
  plan.steps = context.scratch<Step>(op.x.heads * plan.chunks * length);
  plan.firsts = context.scratch<int32_t>(plan.chunks * length);
  const auto make_states = [&] {
    const DType dtype = Access::whole_packs ? DType::bf16 : DType::f32;
    return context.scratch_matrix(dtype, int64_t{plan.chunks} * plan.parts * part_width, state_width);
  };
  plan.states = make_states();
  if (backward.left) plan.dstates = make_states();
  if (plan.chunks == 0) return plan;
  launch(context, {{plan.chunks, op.x.heads}, length}, StepKernel{plan});
  launch(context, {{chains * StateKernel<Access>::pieces, plan.parts, backward.left ? 2 : 1}},
         StateKernel<Access>{plan, {{op.x, op.b, op.initial_state, op.final_state}, backward}});
  return plan;
}

template Plan prepare_states<Aligned>(Context&, const ops::Scan&, const Sweep&);
template Plan prepare_states<Anywise>(Context&, const ops::Scan&, const Sweep&);

}  // namespace scan

template <>
void enqueue(Context& context, const ops::Scan& op) {
  const auto run = all_aligned({op.x, op.b, op.c, op.y}) ? scan::run<Aligned> : scan::run<Anywise>;
  for (int64_t first = 0; first < op.b.width; first += scan::state_width) {
    const Context::Scope scope(context);
    ops::Scan slice = scan::slice_of(op, first);
    if (first > 0) slice.y = scan::scratch_like(context, op.y);
    run(context, slice);
    if (first > 0) enqueue(context, ops::Add{slice.y, op.y, op.y});
  }
}

}  // namespace mbridge::cuda
