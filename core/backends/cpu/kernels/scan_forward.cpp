#include "core/backends/cpu/kernels/scan.hpp"

namespace mbridge::cpu {
namespace {

// log(1 + e^x), by the series of atanh, in which z is at most a third.
MBRIDGE_INLINE Floats softplus(Floats x) {
  const Floats small = exp(min(x, -x)), z = small / (2 + small);
  Floats series{};
  MBRIDGE_UNROLLED
  for (int power = 13; power > 0; power -= 2) series = series * z * z + 2.0F / static_cast<float>(power);
  return max(all(0), x) + z * series;
}

struct ScanScratch {
  PerThread overlaps, state, mixing, outputs, inputs;
};

class ScanForwardTask : ScanTask {
 public:
  using ScanTask::ScanTask;

  void run(const ScanScratch& scratch, int thread) const {
    for (int64_t d = 0; d < op_.documents.count(); ++d) {
      const Span tokens = range_at(op_.documents.offsets, d);
      if (tokens.size() > 1) find_overlaps(tokens, scratch.overlaps[thread]);
      for (int64_t h = heads_.begin; h < heads_.end; ++h) {
        const Tensor initial = state_in(op_.initial_state, d, h), final = state_in(op_.final_state, d, h);
        if (tokens.size() == 1) {
          take_one_token(h, tokens.begin, initial, final);
          continue;
        }
        const Tensor state = scratch.state[thread];
        assign(state, initial);
        for (int64_t i = 0; i < count_chunks(tokens); ++i) {
          const Span chunk = chunk_at(tokens, i);
          const ScanSteps steps(op_, h, chunk);
          read_out(steps, h, chunk, scratch.overlaps[thread].slice_rows(i * scan_chunk, steps.length), scratch, thread);
          if (chunk.end < tokens.end || final) advance(steps, h, chunk, state, state, scratch.inputs[thread]);
        }
        assign(final, state);
      }
    }
  }

 private:
  // The recurrence itself, in one pass over the state.
  void take_one_token(int64_t head, int64_t t, const Tensor& initial, const Tensor& final) const {
    const ScanSteps steps(op_, head, {t, t + 1});
    const Row x(op_.x, t, head), y(op_.y, t, head), b(b_, t), c(c_, t);
    const float decay = steps.whole_decay, skip = op_.skip.at<float>()[head];
    for (int64_t p = 0; p < x.width(); ++p) {
      const Row before(initial, p), after(final, p);
      const float input = steps.steps[0] * x.element(p);
      Floats read{};
      for (int64_t n = 0; n < b.width(); n += lanes) {
        const Floats cells = decay * before[n] + input * b[n];
        after.set(n, cells);
        read += cells * c[n];
      }
      y.set_element(p, sum_of(read) + skip * x.element(p));
    }
  }

  void read_out(const ScanSteps& steps, int64_t head, Span chunk, const Tensor& overlaps, const ScanScratch& scratch,
                int thread) const {
    const int64_t length = steps.length;
    const Tensor x = rows_in(head_of(op_.x, head), chunk), y = scratch.outputs[thread].slice_rows(0, length);
    const Tensor mixing = corner_of(scratch.mixing[thread], length, length);
    const float skip = op_.skip.at<float>()[head];
    product(as_is(rows_in(c_, chunk)), transposed(scratch.state[thread]), y);
    for (int64_t t = 0; t < length; ++t) {
      const Row overlap(corner_of(overlaps, length, t + 1), t), own(x, t), read(y, t);
      Row(mixing, t).fill(
          [&](int64_t u) { return u > t ? all(0) : overlap[u] * steps.decays_to(t, u) * load(steps.steps + u); });
      read.fill([=, decay = steps.from_start[t]](int64_t p) { return decay * read[p] + skip * own[p]; });
    }
    product(as_is(mixing), as_is(x), y, true);
    assign(rows_in(head_of(op_.y, head), chunk), y);
  }
};

}  // namespace

ScanSteps::ScanSteps(const ops::Scan& op, int64_t head, Span tokens)
    : length(tokens.size()), rate(-std::exp(op.a_log.at<float>()[head])) {
  const int64_t padded = round_up(length, lanes);
  for (int64_t t = 0; t < padded; ++t) steps[t] = t < length ? Row(op.dt, tokens.begin + t).element(head) : 0;
  for (int64_t t = 0; t < padded; t += lanes) {
    const Floats raw = load(steps + t) + op.dt_bias.at<float>()[head], unclamped = softplus(raw);
    const Floats step = min(all(op.greatest_step), max(all(op.least_step), unclamped));
    store(steps + t, count_from(t) < static_cast<int32_t>(length) ? step : all(0));
    store(slopes + t, step == unclamped ? sigmoid(raw) : all(0));
  }
  float total = 0;
  for (int64_t t = 0; t < padded; ++t) log_decays[t] = total += steps[t] * rate;
  whole_decay = std::exp(total);
  for (int64_t t = 0; t < padded; t += lanes) {
    store(from_start + t, exp(load(log_decays + t)));
    store(to_end + t, exp(total - load(log_decays + t)));
  }
}

ScanTask::ScanTask(const ops::Scan& op, int64_t task, int64_t shares, PackingSpace& space)
    : op_(op), space_(space), group_(task / shares), b_(head_of(op.b, group_)), c_(head_of(op.c, group_)) {
  const int64_t group_heads = op.x.heads / op.b.heads;
  const Span share = part_of(group_heads, task % shares, shares);
  heads_ = {group_ * group_heads + share.begin, group_ * group_heads + share.end};
}

void ScanTask::find_overlaps(Span tokens, const Tensor& overlaps) const {
  for (int64_t i = 0; i < count_chunks(tokens); ++i) {
    const Span chunk = chunk_at(tokens, i);
    product(as_is(rows_in(c_, chunk)), transposed(rows_in(b_, chunk)),
            overlaps.slice_rows(i * scan_chunk, chunk.size()).slice_columns(0, chunk.size()));
  }
}

Tensor ScanTask::state_in(const Tensor& states, int64_t document, int64_t head) const {
  if (!states) return {};
  return {states.at<float>(document, head * op_.x.width), DType::f32, op_.x.width, 1, states.width, states.head_stride};
}

Tensor ScanTask::weigh_inputs(const ScanSteps& steps, const Tensor& x, const Tensor& room) const {
  for (int64_t t = 0; t < steps.length; ++t) Row(room, t).assign(Row(x, t), steps.steps[t] * steps.to_end[t]);
  return room.slice_rows(0, steps.length);
}

void ScanTask::advance(const ScanSteps& steps, int64_t head, Span tokens, const Tensor& state, const Tensor& next,
                       const Tensor& room) const {
  assign(next, state, steps.whole_decay);
  product(transposed(weigh_inputs(steps, rows_in(head_of(op_.x, head), tokens), room)), as_is(rows_in(b_, tokens)),
          next, true);
}

template <>
void compute(Context& context, const ops::Scan& op) {
  require_floats(op.x);
  context.note("chunked scan");
  context.note(product_kernel_name(op.x.dtype));
  const auto matrix = [&](int64_t rows, int64_t width) { return context.scratch_per_thread(DType::f32, rows, width); };
  const ScanScratch scratch{matrix(most_chunks(op) * scan_chunk, scan_chunk), matrix(op.x.width, op.b.width),
                            matrix(scan_chunk, scan_chunk), matrix(scan_chunk, op.x.width),
                            matrix(scan_chunk, op.x.width)};
  const int64_t shares = ScanTask::shares_per_group(context, op);
  context.parallel(op.b.heads * shares, [&](int64_t task, int thread) {
    ScanForwardTask(op, task, shares, context.packing_space(thread)).run(scratch, thread);
  });
}

}  // namespace mbridge::cpu
