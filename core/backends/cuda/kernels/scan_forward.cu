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
    const int64_t chunk = block_index().x, head = block_index().y, begin = chunk * plan.length;
    const int i = thread_index();
    const auto first_of = [&](int token) {
      return static_cast<int>(span_of(op.documents, lesser(begin + token, op.x.rows - 1)).begin - begin);
    };
    float size = 0;
    if (begin + i < op.x.rows) {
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
    if (head == 0) plan.firsts[begin + i] = first;
  }
};

// Carries a piece of one state through all the chunks: state = pass * state + (weights * left)^T right. Forwards, left
// and right are x and b. Backwards, which is layer 1 of the grid, they are dy and c and the state is its gradient.
template <class Access>
struct StateKernel {
  static constexpr int max_threads = tile_threads, length = chunk_tokens<Access>, piece = 64;
  using Input = Tile<Access, length, piece>;
  static_assert(piece == part_width);
  struct Shared {
    Input left, right;
    Tile<Access, part_width, piece> state;
  };
  Plan plan;
  Tensor dy;

  struct Fetched {
    typename Input::Raw left[Input::packs_per_thread], right[Input::packs_per_thread];
    Step steps[Input::packs_per_thread];
    float pass;
  };

  MBRIDGE_DEVICE static bool backwards() { return block_index().z == 1; }

  MBRIDGE_DEVICE Fetched fetch(int chunk) const {
    const auto part = static_cast<int>(block_index().y);
    const Tensor &left = backwards() ? dy : plan.op.x, &right = backwards() ? plan.op.c : plan.op.b;
    const Place corner = plan.corner(chunk, part);
    const Step* steps = plan.steps_of(corner.head, chunk);
    Fetched next{};
    next.pass = steps[length - 1].from_entry;
    Input::each_pack([&](int i, int row, int column) {
      const Place in_left{corner.row + row, corner.head, corner.column + column};
      const Place in_right{corner.row + row, part / plan.parts_per_group(), block_index().x * piece + column};
      next.steps[i] = steps[row];
      if (in_left.row < left.rows && in_left.column < left.width) next.left[i] = Access::fetch(left, in_left);
      if (in_right.row < right.rows && in_right.column < right.width) next.right[i] = Access::fetch(right, in_right);
    });
    return next;
  }

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const auto chunk_at = [&](int turn) { return backwards() ? plan.chunks - 1 - turn : turn; };
    Accumulator<part_width, piece> state;
    Fetched next = fetch(chunk_at(0));
    for (int turn = 0; turn < plan.chunks; ++turn) {
      Input::each_pack([&](int i, int row, int column) {
        const float weight = backwards() ? next.steps[i].from_entry : next.steps[i].size * next.steps[i].to_exit;
        const Pack<> left = Access::widen(next.left[i]);
        shared.left.set(row, column, make_pack([&](int k) { return weight * left[k]; }));
        shared.right.raw(row, column) = next.right[i];
      });
      state.fill(shared.state, [&](auto cell) { return state[cell]; });
      state.each([&](auto cell) { state[cell] *= next.pass; });
      if (turn + 1 < plan.chunks) next = fetch(chunk_at(turn + 1));
      sync_block();
      shared.state.store(backwards() ? plan.dstates : plan.states,
                         {chunk_at(turn) * part_width, block_index().y, block_index().x * piece});
      state.add_product(transposed(shared.left), as_is(shared.right));
      sync_block();
    }
  }
};

// Blocks are (chunk, group), and take the group's heads in turn, since they share c b^T.
template <class Access>
struct OutputKernel {
  static constexpr int max_threads = tile_threads, resident_blocks = 2, length = chunk_tokens<Access>;
  struct Shared {
    Tile<Access, length, state_width> b, c;
    Tile<Access, part_width, state_width> state;
    Tile<Access, length, part_width> x, y;
    Tile<Access, length, length> mix;
    ChunkSteps<length> steps;
  };
  Plan plan;

  MBRIDGE_DEVICE void operator()(Shared& s) const {
    const ops::Scan& op = plan.op;
    const int64_t chunk = block_index().x, group = block_index().y;
    const int first = static_cast<int>(group) * plan.parts_per_group(), end = first + plan.parts_per_group();
    const auto start_loading = [&](int part) {
      s.x.start_loading(op.x, plan.corner(chunk, part));
      s.state.start_loading(plan.states, {chunk * part_width, part, 0});
      s.steps.start_loading(plan, part / plan.parts_per_head, chunk);
    };
    s.b.start_loading(op.b, {chunk * length, group, 0});
    s.c.start_loading(op.c, {chunk * length, group, 0});
    start_loading(first);
    await_tiles();
    Accumulator<length, length> overlap;
    overlap.add_product(as_is(s.c), transposed(s.b));
    for (int part = first; part < end; ++part) {
      const float skip = op.skip.at<float>()[part / plan.parts_per_head];
      overlap.fill(s.mix, [&](auto cell) {
        return overlap[cell] * s.steps.decay(cell.row, cell.column) * s.steps[cell.column].size;
      });
      Accumulator<length, part_width> y;
      y.add_product(as_is(s.c), transposed(s.state));
      y.each([&](auto cell) { y[cell] = y[cell] * s.steps[cell.row].from_entry + skip * s.x(cell.row, cell.column); });
      sync_block();
      y.add_product(as_is(s.mix), as_is(s.x));
      y.fill(s.y, [&](auto cell) { return y[cell]; });
      sync_block();
      if (part + 1 < end) start_loading(part + 1);
      s.y.store(op.y, plan.corner(chunk, part));
      await_tiles();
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
Plan prepare_states(Context& context, const ops::Scan& op, const Tensor& dy) {
  if (op.b.width > state_width) fail("the CUDA back end scans states of up to {}, not {}", state_width, op.b.width);
  if (op.x.heads % op.b.heads != 0) fail("{} heads of a scan cannot share {} groups", op.x.heads, op.b.heads);
  if (!Access::whole_packs) context.note("own kernels, scalar access");
  constexpr int length = chunk_tokens<Access>;
  Plan plan{op, static_cast<int>(ceil_div(op.x.rows, length)), length,
            static_cast<int>(ceil_div(op.x.width, part_width))};
  plan.steps = context.scratch<Step>(op.x.heads * plan.chunks * length);
  plan.firsts = context.scratch<int32_t>(plan.chunks * length);
  const auto make_states = [&] {
    const DType dtype = Access::whole_packs ? DType::bf16 : DType::f32;
    return context.scratch_matrix(dtype, plan.chunks * part_width, plan.parts() * state_width).with_heads(plan.parts());
  };
  plan.states = make_states();
  if (dy) plan.dstates = make_states();
  if (plan.chunks == 0) return plan;
  launch(context, {{plan.chunks, op.x.heads}, length}, StepKernel{plan});
  launch(context, {{state_width / StateKernel<Access>::piece, plan.parts(), dy ? 2 : 1}},
         StateKernel<Access>{plan, dy});
  return plan;
}

template Plan prepare_states<Aligned>(Context&, const ops::Scan&, const Tensor&);
template Plan prepare_states<Anywise>(Context&, const ops::Scan&, const Tensor&);

}  // namespace scan

template <>
void enqueue(Context& context, const ops::Scan& op) {
  all_aligned({op.x, op.b, op.c, op.y}) ? scan::run<Aligned>(context, op) : scan::run<Anywise>(context, op);
}

}  // namespace mbridge::cuda
