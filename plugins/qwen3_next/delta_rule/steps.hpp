#pragma once

#include <cmath>

#include "tile.hpp"

// Both passes, as steps whose items share nothing. The CPU, the GPU and the emulator run this one source.
//
// The columns of S change independently, and so do those of its gradient D. Once r and dv are known, so do their rows.
// Every sum over a matrix is thus made by the item that holds those elements, and no S is kept for each token.
namespace delta_rule {

MB_INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

MB_INLINE float dot(const float* a, const float* b, int count) {
  constexpr int kSums = 16;
  float sums[kSums] = {}, total = 0;
  int i = 0;
  for (; i + kSums <= count; i += kSums) {
    for (int n = 0; n < kSums; ++n) sums[n] += a[i + n] * b[i + n];
  }
  for (; i < count; ++i) total += a[i] * b[i];
  for (const float sum : sums) total += sum;
  return total;
}

MB_INLINE float* widen(const mb_tensor& x, int64_t t, int64_t head, const Rows& rows) {
  float* row = rows(head, t);
  load_head(x, t, head, row);
  for (int64_t i = x.width; i < rows.width; ++i) row[i] = 0;
  return row;
}

MB_INLINE void scale(float* row, int count, float factor) {
  for (int i = 0; i < count; ++i) row[i] *= factor;
}

MB_INLINE float query_scale(const Job& job) { return 1 / sqrtf(static_cast<float>(job.key_width())); }
MB_INLINE bool is_anchor(int64_t t) { return t % kAnchorPeriod == kAnchorPeriod - 1; }

// An item is one key head of one token.
struct Prepare {
  static MB_INLINE int64_t count(const Job& job) { return job.key_heads() * job.tokens(); }

  static MB_INLINE void run(const Job& job, int64_t item) {
    const int64_t key = item / job.tokens(), t = item % job.tokens();
    for (int i = kQuery; i <= kKey; ++i) {
      float* row = widen(job.inputs[i], t, key, i == kQuery ? job.q : job.k);
      const float inverse = job.inverse_lengths(key, t)[i] = 1 / sqrtf(dot(row, row, job.key_width()) + kEpsilon);
      scale(row, job.key_width(), i == kQuery ? inverse * query_scale(job) : inverse);
    }
    for (int64_t h = key * job.group(); h < (key + 1) * job.group(); ++h) {
      const float step = load(job.inputs[kAlpha], t, h) + load(job.parameters[kDtBias], 0, h);
      const float rate = expf(load(job.parameters[kALog], 0, h));
      float* gates = job.gates(h, t);
      gates[kLogDecay] = -rate * (step > 20 ? step : log1pf(expf(step)));
      gates[kDecay] = expf(gates[kLogDecay]);
      gates[kStrength] = sigmoid(load(job.inputs[kBeta], t, h));
      widen(job.inputs[kValue], t, h, job.v);
      if (!job.backward) continue;
      gates[kLogDecaySlope] = -rate * sigmoid(step);
      widen(job.result_gradient, t, h, job.dy);
      scale(widen(job.saved, t, h, job.u), job.value_width(), gates[kStrength]);
    }
  }
};

// An item of a sweep: the lanes from `first` on, of one head through one document.
struct Sweep {
  int64_t first, head, key, document, begin, end;

  MB_INLINE Sweep(const Job& job, int64_t item, int64_t width, int lanes) {
    const int64_t tiles = (width + lanes - 1) / lanes;
    first = item % tiles * lanes;
    head = item / tiles % job.heads();
    key = head / job.group();
    document = item / tiles / job.heads();
    begin = job.offsets[document];
    end = job.offsets[document + 1];
  }

  static MB_INLINE int64_t count(const Job& job, int64_t width, int lanes) {
    return job.documents * job.heads() * ((width + lanes - 1) / lanes);
  }

  // What the last token computes for the one after it is not used.
  MB_INLINE int64_t next(int64_t t) const { return t + 1 < end ? t + 1 : t; }
};

// Columns of S, forwards: y and r.
template <class Tile>
struct Recall {
  static constexpr int kLanes = Tile::kLanes;
  static MB_INLINE int64_t count(const Job& job) { return Sweep::count(job, job.value_width(), kLanes); }

  static MB_INLINE void run(const Job& job, int64_t item) {
    const Sweep at(job, item, job.value_width(), kLanes);
    if (at.begin == at.end) return;
    const int64_t lanes = job.value_width() - at.first < kLanes ? job.value_width() - at.first : kLanes;
    const int kept_rows = job.state.width > 0 ? job.key_width() : 0;
    Tile memory(job.key_width());
    float r[kLanes] = {}, u[kLanes] = {}, y[kLanes], recalled[kLanes] = {};
    for (int i = 0; i < kept_rows; ++i) {
      const float* kept = address<float>(job.state, at.document, at.head, int64_t{i} * job.value_width() + at.first);
      for (int64_t n = 0; n < lanes; ++n) r[n] = kept[n];
      memory.set(i, r);
    }
    const float* k = job.k(at.key, at.begin);
    if (kept_rows > 0) memory.write_and_read_twice(1, k, u, k, y, k, recalled);
    for (int64_t t = at.begin; t < at.end; ++t) {
      const float decay = job.gates(at.head, t)[kDecay], strength = job.gates(at.head, t)[kStrength];
      const float* v = job.v(at.head, t) + at.first;
      for (int n = 0; n < kLanes; ++n) {
        r[n] = v[n] - decay * recalled[n];
        u[n] = strength * r[n];
      }
      memory.write_and_read_twice(decay, job.k(at.key, t), u, job.q(at.key, t), y, job.k(at.key, at.next(t)), recalled);
      store(job.result, t, at.head, at.first, y, kLanes);
      store(job.saved, t, at.head, at.first, r, kLanes);
    }
    for (int i = 0; i < kept_rows; ++i) {
      memory.get(i, r);
      store(job.state, at.document, at.head, int64_t{i} * job.value_width() + at.first, r, lanes);
    }
  }
};

// Columns of D, backwards: dv. D = the next token's decay (D - k dv^T), plus this one's q dy^T.
template <class Tile>
struct ValueGradient {
  static constexpr int kLanes = Tile::kLanes;
  static MB_INLINE int64_t count(const Job& job) { return Sweep::count(job, job.value_width(), kLanes); }

  static MB_INLINE void run(const Job& job, int64_t item) {
    const Sweep at(job, item, job.value_width(), kLanes);
    if (at.begin == at.end) return;
    Tile gradient(job.key_width());
    float decay = 0, erased[kLanes] = {}, du[kLanes];
    for (int64_t t = at.end - 1; t >= at.begin; --t) {
      gradient.write_twice_and_read(decay, job.k(at.key, at.next(t)), erased, job.q(at.key, t),
                                    job.dy(at.head, t) + at.first, job.k(at.key, t), du);
      decay = job.gates(at.head, t)[kDecay];
      const float strength = job.gates(at.head, t)[kStrength];
      float* dv = job.dv(at.head, t) + at.first;
      for (int n = 0; n < kLanes; ++n) {
        dv[n] = strength * du[n];
        erased[n] = -decay * strength * du[n];
      }
    }
  }
};

// Rows of S, forwards, and then of D, backwards: dq and dk. An anchor's first row is left with the sums of S times D.
template <class Tile>
struct KeyGradients {
  static constexpr int kLanes = Tile::kLanes;
  static MB_INLINE int64_t count(const Job& job) { return Sweep::count(job, job.key_width(), kLanes); }

  static MB_INLINE void run(const Job& job, int64_t item) {
    const Sweep at(job, item, job.key_width(), kLanes);
    if (at.begin == at.end) return;
    Tile tile(job.value_width());
    sweep_memory(job, at, tile);
    tile.clear();
    sweep_gradient(job, at, tile);
  }

 private:
  static MB_INLINE float* anchor(const Job& job, const Sweep& at, int64_t t, int row) {
    return job.anchors(at.head, t / kAnchorPeriod) + row * job.k.width + at.first;
  }

  static MB_INLINE void sweep_memory(const Job& job, const Sweep& at, Tile& memory) {
    float read[kLanes] = {};
    for (int64_t t = at.begin; t < at.end; ++t) {
      const float decay = job.gates(at.head, t)[kDecay];
      float* dk = job.dk(at.head, t) + at.first;
      for (int n = 0; n < kLanes; ++n) dk[n] = -decay * read[n];
      memory.write_and_read_twice(decay, job.u(at.head, t), job.k(at.key, t) + at.first, job.dy(at.head, t),
                                  job.dq(at.head, t) + at.first, job.dv(at.head, at.next(t)), read);
      for (int i = 0; is_anchor(t) && i < job.value_width(); ++i) memory.get(i, anchor(job, at, t, i));
    }
  }

  static MB_INLINE void sweep_gradient(const Job& job, const Sweep& at, Tile& gradient) {
    float decay = 0, erased[kLanes] = {}, row[kLanes];
    for (int64_t t = at.end - 1; t >= at.begin; --t) {
      gradient.write_twice_and_read(decay, job.dv(at.head, at.next(t)), erased, job.dy(at.head, t),
                                    job.q(at.key, t) + at.first, job.u(at.head, t), row);
      decay = job.gates(at.head, t)[kDecay];
      const float* k = job.k(at.key, t) + at.first;
      float* dk = job.dk(at.head, t) + at.first;
      for (int n = 0; n < kLanes; ++n) {
        dk[n] += row[n];
        erased[n] = -decay * k[n];
      }
      if (!is_anchor(t)) continue;
      float sums[kLanes] = {};
      for (int i = 0; i < job.value_width(); ++i) {
        gradient.get(i, row);
        const float* memory = anchor(job, at, t, i);
        for (int n = 0; n < kLanes; ++n) sums[n] += row[n] * memory[n];
      }
      memcpy(anchor(job, at, t, 0), sums, sizeof sums);
    }
  }
};

// An item is one key head of one token. It writes all gradients of inputs but alpha's.
struct FinishTokens {
  static MB_INLINE int64_t count(const Job& job) { return Prepare::count(job); }

  static MB_INLINE void run(const Job& job, int64_t item) {
    const int64_t key = item / job.tokens(), t = item % job.tokens(), first = key * job.group();
    const int keys = job.key_width(), values = job.value_width();
    for (int64_t h = first; h < first + job.group(); ++h) {
      const float* dv = job.dv(h, t);
      float* gates = job.gates(h, t);
      store(job.input_gradients[kValue], t, h, 0, dv, values);
      store(job.input_gradients[kBeta], t, h, 0,
            dot(dv, address<float>(job.saved, t, h), values) * (1 - gates[kStrength]));
      float kept = is_anchor(t) ? 0 : dot(job.q(key, t), job.dq(h, t), keys);
      for (int i = 0; is_anchor(t) && i < keys; ++i) kept += job.anchors(h, t / kAnchorPeriod)[i];
      gates[kLogDecayChange] = kept - dot(dv, job.v(h, t), values);
    }
    for (int input = kQuery; input <= kKey; ++input) {
      const Rows& parts = input == kQuery ? job.dq : job.dk;
      const float* unit = (input == kQuery ? job.q : job.k)(key, t);
      float* total = parts(first, t);
      for (int64_t h = first + 1; h < first + job.group(); ++h) {
        const float* part = parts(h, t);
        for (int i = 0; i < keys; ++i) total[i] += part[i];
      }
      const float size = input == kQuery ? query_scale(job) : 1, inverse = job.inverse_lengths(key, t)[input];
      const float along = dot(unit, total, keys) / size;
      for (int i = 0; i < keys; ++i) total[i] = inverse * (size * total[i] - along * unit[i]);
      store(job.input_gradients[input], t, key, 0, total, keys);
    }
  }
};

// An item is one head of one document. The gradient of a token's log(decay) is the sum of S times D, less dv . v.
struct FinishDecays {
  static MB_INLINE int64_t count(const Job& job) { return Sweep::count(job, 1, 1); }

  static MB_INLINE void run(const Job& job, int64_t item) {
    const Sweep at(job, item, 1, 1);
    float running = 0, shares[2] = {};
    for (int64_t t = at.end - 1; t >= at.begin; --t) {
      const float* gates = job.gates(at.head, t);
      running = t == at.begin ? 0 : (is_anchor(t) ? 0 : running) + gates[kLogDecayChange];
      const float dalpha = running * gates[kLogDecaySlope];
      store(job.input_gradients[kAlpha], t, at.head, 0, dalpha);
      shares[kALog] += running * gates[kLogDecay];
      shares[kDtBias] += dalpha;
    }
    store(job.shares, at.document, at.head, 0, shares, 2);
  }
};

// An item is one head. It adds the documents' shares of one parameter's gradient, in their order.
struct ParameterSum {
  mb_tensor shares, total;
  int parameter;
};
struct SumShares {
  static MB_INLINE int64_t count(const ParameterSum& sum) { return sum.total.width > 0 ? sum.total.heads : 0; }

  static MB_INLINE void run(const ParameterSum& sum, int64_t head) {
    float total = 0;
    for (int64_t document = 0; document < sum.shares.rows; ++document)
      total += load(sum.shares, document, head, sum.parameter);
    *address<float>(sum.total, 0, head) += total;
  }
};

// Runs the items of a step one after the other.
struct InOrder {
  template <class Step, class Work>
  MB_INLINE void run(const Work& work) const {
    for (int64_t item = 0; item < Step::count(work); ++item) Step::run(work, item);
  }
};

template <class Tile, class Runner>
inline __attribute__((always_inline)) void run_steps(const Job& job, const Runner& runner) {
  runner.template run<Prepare>(job);
  if (!job.backward) return runner.template run<Recall<Tile>>(job);
  runner.template run<ValueGradient<Tile>>(job);
  runner.template run<KeyGradients<Tile>>(job);
  runner.template run<FinishTokens>(job);
  runner.template run<FinishDecays>(job);
}

template <class Runner>
void sum_shares(const mb_run& run, const Runner& runner) {
  for (int p = kALog; run.backward != 0 && p <= kDtBias; ++p)
    runner.template run<SumShares>(ParameterSum{whole_job(run).shares, run.parameter_gradients[p], p});
}

// As a GPU does it: all heads and documents at once, with one lane to a thread.
template <class Runner>
void run_by_lanes(const mb_run& run, const Runner& runner) {
  Job job = whole_job(run);
  job.lay_out(memory_for_rows(run));
  run_steps<Tile<float, 1>>(job, runner);
  sum_shares(run, runner);
}

}  // namespace delta_rule
