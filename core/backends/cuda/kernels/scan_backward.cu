// The scan's gradients. The states are computed again, which is cheaper than keeping them for every layer.
#include "core/backends/cuda/kernels/scan.hpp"

namespace mbridge::cuda {
namespace scan {
namespace {

// Sums over one part's columns, from which a token's step gets its gradient.
struct alignas(16) TokenSums {
  float reads;    // the gradient of the token's log_decay, through all that it reads
  float inside;   // the gradient of its step size, through its input to this chunk's tokens
  float leaving;  // the same, through its input to the state that leaves
  float skip;     // dy . x
};

// Blocks are (chunk, group), and take the group's heads in turn, adding up db and dc in registers.
template <class Access>
struct GradientKernel {
  static constexpr int max_threads = tile_threads, length = chunk_tokens<Access>;
  static constexpr int stages = Access::whole_packs ? 2 : 1;
  using Square = Accumulator<length, length>;
  using Wide = Accumulator<length, state_width>;

  struct Stage {
    Tile<Access, length, part_width> x, dy;
    Tile<Access, part_width, state_width> state, dstate;
    ChunkSteps<length> steps;
  };
  struct Shared {
    Tile<Access, length, state_width> b, c;
    Stage stage[stages];
    Tile<Access, length, length> mix, dmix;
    float reads[Square::column_parts][length], entry_reads[Wide::column_parts][length];
    float inside[Square::row_parts][length], leaving[Wide::column_parts][length];
    float skip[length], passing[tile_threads / warp_size];
  };
  Plan plan;
  ops::ScanBackward op;
  TokenSums* sums;  // [parts, chunks * length]

  MBRIDGE_DEVICE void start_loading(Stage& in, Span tokens, int part) const {
    const int64_t chunk = block_index().x;
    in.x.start_loading(until(tokens, plan.op.x), plan.corner(tokens, part));
    in.dy.start_loading(until(tokens, op.dy), plan.corner(tokens, part));
    in.state.start_loading(plan.states, plan.state_corner(chunk, part));
    in.dstate.start_loading(plan.dstates, plan.state_corner(chunk, part));
    in.steps.start_loading(plan, part / plan.parts_per_head, chunk);
  }

  // The chunk's own tokens: mix carries dy back to x, and dmix is the gradient of c b^T.
  MBRIDGE_DEVICE static void mix_tokens(Shared& s, const Stage& in, const Square& overlap) {
    Square pairs, decays;
    pairs.add_product(as_is(in.dy), transposed(in.x));
    pairs.each([&](auto cell) {
      if (cell.row == cell.column) s.skip[cell.row] = pairs[cell];
      decays[cell] = in.steps.decay(cell.row, cell.column);
      pairs[cell] *= decays[cell];
    });
    Square::fill(s.mix, [&](auto cell) { return overlap[cell] * decays[cell]; });
    Square::fill(s.dmix, [&](auto cell) { return pairs[cell] * in.steps[cell.column].size; });
    Square::sum_rows(s.reads, [&](auto cell) { return overlap[cell] * pairs[cell] * in.steps[cell.column].size; });
    Square::sum_columns(s.inside, [&](auto cell) { return overlap[cell] * pairs[cell]; });
  }

  // The states that enter and leave.
  MBRIDGE_DEVICE static void cross_edges(Shared& s, Stage& in, Wide& db, Wide& dc) {
    Wide term;
    term.add_product(as_is(in.dy), as_is(in.state));
    Wide::sum_rows(s.entry_reads, [&](auto cell) { return term[cell] * s.c(cell.row, cell.column); });
    Wide::each([&](auto cell) { dc[cell] += term[cell] * in.steps[cell.row].from_entry; });
    term = {};
    term.add_product(as_is(in.x), as_is(in.dstate));
    Wide::sum_rows(s.leaving, [&](auto cell) { return term[cell] * s.b(cell.row, cell.column); });
    Wide::each([&](auto cell) { db[cell] += term[cell] * (in.steps[cell.row].to_exit * in.steps[cell.row].size); });
    float passing = 0;
    in.state.each_pack([&](int row, int column) {
      passing += dot(Access::widen(in.state.raw(row, column)), Access::widen(in.dstate.raw(row, column)));
    });
    passing = warp_reduce(passing, Plus{});
    if (lane_index() == 0) s.passing[warp_index()] = passing;
  }

  MBRIDGE_DEVICE static TokenSums gather(const Shared& s, const Stage& in, int i) {
    const auto total = [&](const auto& pieces) {
      float sum = 0;
      for (const auto& piece : pieces) sum += piece[i];
      return sum;
    };
    float entry = total(s.entry_reads);
    // The entering state passes through with the last token's decay.
    if (i == length - 1) {
      for (const float piece : s.passing) entry += piece;
    }
    return {total(s.reads) + entry * in.steps[i].from_entry, total(s.inside), total(s.leaving) * in.steps[i].to_exit,
            s.skip[i]};
  }

  MBRIDGE_DEVICE void operator()(Shared& s) const {
    const int64_t chunk = block_index().x;
    const Span tokens = plan.tokens_of(chunk);
    const Place group{tokens.begin, block_index().y, 0};
    const int first = static_cast<int>(group.head) * plan.parts_per_group, end = first + plan.parts_per_group;
    s.b.start_loading(until(tokens, plan.op.b), group);
    s.c.start_loading(until(tokens, plan.op.c), group);
    start_loading(s.stage[first % stages], tokens, first);
    await_tiles();
    Square overlap;
    overlap.add_product(as_is(s.c), transposed(s.b));
    Wide db, dc;
    for (int part = first; part < end; ++part) {
      Stage& in = s.stage[part % stages];
      if (stages > 1 && part + 1 < end) start_loading(s.stage[(part + 1) % stages], tokens, part + 1);
      mix_tokens(s, in, overlap);
      cross_edges(s, in, db, dc);
      Accumulator<length, part_width> dinput;
      dinput.add_product(as_is(s.b), transposed(in.dstate));
      dinput.each([&](auto cell) { dinput[cell] *= in.steps[cell.row].to_exit; });
      sync_block();
      dinput.add_product(transposed(s.mix), as_is(in.dy));
      dc.add_product(as_is(s.dmix), as_is(s.b));
      db.add_product(transposed(s.dmix), as_is(s.c));
      const float skip = plan.skip_of(part);
      // dx takes x's place. Each thread stores the very packs that it next loads over.
      dinput.fill(in.x, [&](auto cell) {
        return dinput[cell] * in.steps[cell.row].size + skip * in.dy(cell.row, cell.column);
      });
      const int i = thread_index(), row = part * plan.chunks + static_cast<int>(chunk);
      if (i < length) sums[int64_t{row} * length + i] = gather(s, in, i);
      await_tiles();
      in.x.store(until(tokens, op.dx), plan.corner(tokens, part));
      if (stages == 1 && part + 1 < end) {
        start_loading(in, tokens, part + 1);
        await_tiles();
      }
    }
    Wide::fill(s.b, [&](auto cell) { return db[cell]; });
    Wide::fill(s.c, [&](auto cell) { return dc[cell]; });
    sync_block();
    s.b.store(until(tokens, op.db), group);
    s.c.store(until(tokens, op.dc), group);
  }
};

// Blocks are (chunk, head), with a thread for each token. Each leaves its share of the head's three parameters.
struct StepGradientKernel {
  static constexpr int max_threads = 64;
  struct Shared {
    float from_here[max_threads], leaving[max_threads], per_warp[max_threads / warp_size];
  };
  Plan plan;
  Tensor ddt;
  const TokenSums* sums;
  Tensor da_log, ddt_bias, dskip;  // [chunks, heads]

  MBRIDGE_DEVICE void operator()(Shared& s) const {
    const int64_t chunk = block_index().x, head = block_index().y;
    const int i = thread_index();
    TokenSums own{};
    for (int64_t part = head * plan.parts_per_head; part < (head + 1) * plan.parts_per_head; ++part) {
      const TokenSums more = sums[(part * plan.chunks + chunk) * plan.length + i];
      own = {own.reads + more.reads, own.inside + more.inside, own.leaving + more.leaving, own.skip + more.skip};
    }
    const float size = plan.steps_of(head, chunk)[i].size, rate = rate_of(plan.op, head);
    s.from_here[i] = own.reads - size * own.inside;
    s.leaving[i] = size * own.leaving;
    sync_block();
    // A token's decay acts on everything that enters before it and is read, or leaves, from it on.
    float dlog_decay = 0;
    for (int j = 0; j < plan.length; ++j) dlog_decay += j < i ? s.leaving[j] : s.from_here[j];
    const Span tokens = plan.tokens_of(chunk);
    const int64_t token = tokens.begin + i;
    float draw = 0;
    if (token < tokens.end) {
      const float raw = raw_step(plan.op, token, head), unclamped = softplus(raw);
      const bool clamped = unclamped < plan.op.least_step || unclamped > plan.op.greatest_step;
      draw = clamped ? 0 : (own.inside + own.leaving + rate * dlog_decay) * sigmoid(raw);
      write(ddt, token, 0, head, draw);
    }
    const auto leave = [&](const Tensor& partials, float value) {
      value = group_reduce(value, Plus{}, plan.length, s.per_warp);
      if (i == 0) *partials.at<float>(chunk, 0, head) = value;
    };
    leave(da_log, dlog_decay * size * rate);
    leave(ddt_bias, draw);
    leave(dskip, own.skip);
  }
};

template <class Access>
void run(Context& context, const ops::ScanBackward& op) {
  const ops::Scan& f = op.forward;
  const Plan plan = prepare_states<Access>(context, f, {op.dy, f.c, op.dfinal_state, op.dinitial_state});
  auto* sums = context.scratch<TokenSums>(int64_t{plan.parts} * plan.chunks * plan.length);
  launch(context, {{plan.chunks, f.b.heads}}, GradientKernel<Access>{plan, op, sums});
  const auto partials = [&] { return context.scratch_matrix(DType::f32, plan.chunks, f.x.heads); };
  const StepGradientKernel steps{plan, op.ddt, sums, partials(), partials(), partials()};
  launch(context, {{plan.chunks, f.x.heads}, plan.length}, steps);
  add_partials(context, steps.da_log, op.da_log);
  add_partials(context, steps.ddt_bias, op.ddt_bias);
  add_partials(context, steps.dskip, op.dskip);
}

}  // namespace
}  // namespace scan

template <>
void enqueue(Context& context, const ops::ScanBackward& op) {
  const bool aligned = all_aligned({op.forward.x, op.forward.b, op.forward.c, op.dy, op.dx, op.db, op.dc});
  for (int64_t first = 0; first < op.db.width; first += scan::state_width) {
    const Context::Scope scope(context);
    ops::ScanBackward slice = op;
    slice.forward = scan::slice_of(op.forward, first);
    slice.forward.final_state = {};
    slice.dfinal_state = scan::slice_of(op.dfinal_state, first);
    slice.dinitial_state = scan::slice_of(op.dinitial_state, first);
    slice.db = scan::slice_of(op.db, first);
    slice.dc = scan::slice_of(op.dc, first);
    if (first > 0) {
      slice.dx = scan::scratch_like(context, op.dx);
      slice.ddt = scan::scratch_like(context, op.ddt);
      slice.dskip = {};
    }
    (aligned ? scan::run<Aligned> : scan::run<Anywise>)(context, slice);
    if (first == 0) continue;
    enqueue(context, ops::Add{slice.dx, op.dx, op.dx});
    enqueue(context, ops::Add{slice.ddt, op.ddt, op.ddt});
  }
}

}  // namespace mbridge::cuda
