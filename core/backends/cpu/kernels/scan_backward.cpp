// The scan's gradients. For each head of a document, the states before its chunks are computed again, and then the
// chunks are taken from the last to the first. scan.hpp gives the formula.
#include "core/backends/cpu/kernels/scan.hpp"

namespace mbridge::cpu {
namespace {

// With L tokens in a chunk.
template <class Matrix>
struct ScanGradientScratch {
  Matrix overlaps, doverlaps;  // [chunks * L, L]
  Matrix states, dstate;       // [chunks * P, N] and [P, N]
  Matrix mixing, dmixing;      // [L, L]
  Matrix weighted, dinputs;    // [L, P]
  Matrix dreads;               // [L, N]
};

class ScanBackwardTask : ScanTask {
 public:
  // db and dc are this task's own fp32 sums.
  ScanBackwardTask(const ScanTask& task, const ops::ScanBackward& op, const ScanGradientScratch<Tensor>& scratch,
                   const Tensor& db, const Tensor& dc)
      : ScanTask(task), backward_(op), s_(scratch), db_(db), dc_(dc) {}

  void run() const {
    clear(db_);
    clear(dc_);
    for (int64_t d = 0; d < op_.documents.count(); ++d) {
      const Span tokens = range_at(op_.documents.offsets, d);
      find_overlaps(tokens, s_.overlaps);
      clear(s_.doverlaps.slice_rows(0, tokens.size()));
      for (int64_t h = heads_.begin; h < heads_.end; ++h) take_head(d, tokens, h);
      for (int64_t i = 0; i < count_chunks(tokens); ++i) {
        const Span chunk = chunk_at(tokens, i);
        const Tensor doverlaps = square_in(s_.doverlaps, i, chunk.size());
        product(as_is(doverlaps), as_is(rows_in(b_, chunk)), rows_in(dc_, chunk), true);
        product(transposed(doverlaps), as_is(rows_in(c_, chunk)), rows_in(db_, chunk), true);
      }
    }
  }

 private:
  // One head over one chunk.
  struct Chunk {
    ScanSteps steps;
    int64_t index, head;
    Span tokens;
    Tensor x, dy, dinputs;  // an input is x times its step
    // The gradient of the log of token t's own decay is the sum of dthrough[v >= t] and dbefore[u < t], and dwhole.
    float dthrough[scan_chunk], dbefore[scan_chunk], dwhole;
  };

  static Tensor square_in(const Tensor& stack, int64_t index, int64_t side) {
    return stack.slice_rows(index * scan_chunk, side).slice_columns(0, side);
  }
  Tensor state_before(int64_t index) const { return s_.states.slice_rows(index * op_.x.width, op_.x.width); }

  void take_head(int64_t document, Span tokens, int64_t head) const {
    const int64_t chunks = count_chunks(tokens);
    if (chunks > 0) assign(state_before(0), state_in(op_.initial_state, document, head));
    for (int64_t i = 0; i + 1 < chunks; ++i) {
      const Span span = chunk_at(tokens, i);
      advance(ScanSteps(op_, head, span), head, span, state_before(i), state_before(i + 1), s_.weighted);
    }
    assign(s_.dstate, state_in(backward_.dfinal_state, document, head));
    for (int64_t i = chunks - 1; i >= 0; --i) {
      const Span span = chunk_at(tokens, i);
      Chunk chunk{ScanSteps(op_, head, span),
                  i,
                  head,
                  span,
                  rows_in(head_of(op_.x, head), span),
                  rows_in(head_of(backward_.dy, head), span),
                  s_.dinputs.slice_rows(0, span.size())};
      through_final_state(chunk);
      through_mixing(chunk);
      through_initial_state(chunk);
      finish(chunk);
    }
    assign(state_in(backward_.dinitial_state, document, head), s_.dstate);
  }

  void through_final_state(Chunk& chunk) const {
    const ScanSteps& steps = chunk.steps;
    product(as_is(weigh_inputs(steps, chunk.x, s_.weighted)), as_is(s_.dstate), rows_in(db_, chunk.tokens), true);
    product(as_is(rows_in(b_, chunk.tokens)), transposed(s_.dstate), chunk.dinputs);
    for (int64_t t = 0; t < steps.length; ++t) {
      const Row dinput(chunk.dinputs, t);
      chunk.dbefore[t] = dot(dinput, Row(s_.weighted, t));
      dinput.assign(dinput, steps.to_end[t]);
    }
    const Tensor state = state_before(chunk.index);
    for (int64_t p = 0; p < state.rows; ++p) chunk.dwhole += steps.whole_decay * dot(Row(state, p), Row(s_.dstate, p));
  }

  void through_mixing(Chunk& chunk) const {
    const ScanSteps& steps = chunk.steps;
    const Tensor mixing = square_in(s_.mixing, 0, steps.length), dmixing = square_in(s_.dmixing, 0, steps.length);
    const Tensor overlaps = square_in(s_.overlaps, chunk.index, steps.length);
    const Tensor doverlaps = square_in(s_.doverlaps, chunk.index, steps.length);
    product(as_is(chunk.dy), transposed(chunk.x), dmixing);
    for (int64_t t = 0; t < steps.length; ++t) {
      const Row overlap(overlaps, t), doverlap(doverlaps, t), slope(dmixing, t);
      Floats arriving{};
      Row(mixing, t).fill([&](int64_t u) {
        if (u > t) return all(0);
        const Floats decay = steps.decays_to(t, u), term = slope[u] * decay * load(steps.steps + u);
        doverlap.add(u, term);
        const Floats dlog = count_from(u) < static_cast<int32_t>(t) ? term * overlap[u] : all(0);
        arriving += dlog;
        store(chunk.dthrough + u, load(chunk.dthrough + u) - dlog);
        return overlap[u] * decay;
      });
      chunk.dthrough[t] += sum_of(arriving);
    }
    product(transposed(mixing), as_is(chunk.dy), chunk.dinputs, true);
  }

  void through_initial_state(Chunk& chunk) const {
    const ScanSteps& steps = chunk.steps;
    const Tensor dy = s_.weighted.slice_rows(0, steps.length), dc = s_.dreads.slice_rows(0, steps.length);
    const Tensor c = rows_in(c_, chunk.tokens);
    for (int64_t t = 0; t < steps.length; ++t) Row(dy, t).assign(Row(chunk.dy, t), steps.from_start[t]);
    product(as_is(dy), as_is(state_before(chunk.index)), dc);
    for (int64_t t = 0; t < steps.length; ++t) {
      chunk.dthrough[t] += dot(Row(dc, t), Row(c, t));
      Row(dc_, chunk.tokens.begin + t).add(Row(dc, t));
    }
    assign(s_.dstate, s_.dstate, steps.whole_decay);
    product(transposed(dy), as_is(c), s_.dstate, true);
  }

  void finish(const Chunk& chunk) const {
    const ScanSteps& steps = chunk.steps;
    const float skip = op_.skip.at<float>()[chunk.head];
    // The sum of dthrough over the whole chunk starts it, and each token passed leaves it.
    double dlog_decay = std::accumulate(chunk.dthrough, chunk.dthrough + steps.length, double{chunk.dwhole});
    double da_log = 0, ddt_bias = 0, dskip = 0;
    for (int64_t t = 0; t < steps.length; ++t) {
      const Row x(chunk.x, t), dy(chunk.dy, t), dinput(chunk.dinputs, t);
      const double ddt = (dot(dinput, x) + dlog_decay * steps.rate) * steps.slopes[t];
      da_log += dlog_decay * steps.rate * steps.steps[t];
      ddt_bias += ddt;
      dskip += dot(dy, x);
      dlog_decay += double{chunk.dbefore[t]} - chunk.dthrough[t];
      Row(backward_.ddt, chunk.tokens.begin + t).set_element(chunk.head, static_cast<float>(ddt));
      Row(backward_.dx, chunk.tokens.begin + t, chunk.head).fill([=, step = steps.steps[t]](int64_t p) {
        return step * dinput[p] + skip * dy[p];
      });
    }
    const auto add = [&](const Tensor& gradient, double term) {
      if (gradient) gradient.at<float>()[chunk.head] += static_cast<float>(term);
    };
    add(backward_.da_log, da_log);
    add(backward_.ddt_bias, ddt_bias);
    add(backward_.dskip, dskip);
  }

  const ops::ScanBackward& backward_;
  ScanGradientScratch<Tensor> s_;
  Tensor db_, dc_;
};

}  // namespace

template <>
void compute(Context& context, const ops::ScanBackward& op) {
  const ops::Scan& f = op.forward;
  require_floats(f.x);
  context.note("chunked scan");
  context.note(product_kernel_name(f.x.dtype));
  const auto matrix = [&](int64_t rows, int64_t width) { return context.scratch_per_thread(DType::f32, rows, width); };
  const int64_t chunks = most_chunks(f), side = scan_chunk, p = f.x.width, n = f.b.width, tokens = f.x.rows;
  const ScanGradientScratch<PerThread> all{matrix(chunks * side, side),
                                           matrix(chunks * side, side),
                                           matrix(chunks * p, n),
                                           matrix(p, n),
                                           matrix(side, side),
                                           matrix(side, side),
                                           matrix(side, p),
                                           matrix(side, p),
                                           matrix(side, n)};
  const int64_t shares = ScanTask::shares_per_group(context, f), tasks = f.b.heads * shares;
  const Tensor db = context.scratch_matrix(DType::f32, tasks * tokens, n);
  const Tensor dc = context.scratch_matrix(DType::f32, tasks * tokens, n);
  context.parallel(tasks, [&](int64_t task, int i) {
    const ScanGradientScratch<Tensor> own{all.overlaps[i], all.doverlaps[i], all.states[i],
                                          all.dstate[i],   all.mixing[i],    all.dmixing[i],
                                          all.weighted[i], all.dinputs[i],   all.dreads[i]};
    ScanBackwardTask(ScanTask(f, task, shares, context.packing_space(i)), op, own, db.slice_rows(task * tokens, tokens),
                     dc.slice_rows(task * tokens, tokens))
        .run();
  });
  for_each_row(context, op.db, [&](int64_t t, int64_t group) {
    add_shares(db, shares, op.db, t, group);
    add_shares(dc, shares, op.dc, t, group);
  });
}

}  // namespace mbridge::cpu
