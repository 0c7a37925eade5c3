// The ops that mix the tokens of a document.
#include "core/backends/reference/formulas.hpp"

namespace mbridge::reference {
namespace {

// One query's softmax over the keys from `first` to `last`.
struct Softmax {
  int64_t token, head, kv_head, first, last;
  Values weights;
  double log_sum;
};

std::pair<int64_t, int64_t> keys_of(const ops::Attention& op, int64_t d) {
  if (!op.key_counts) return {index_at(op.documents.offsets, d), index_at(op.documents.offsets, d + 1)};
  const int64_t begin = index_at(op.key_documents.offsets, d);
  return {begin, begin + index_at(op.key_counts, d)};
}

template <class Visit>
void for_each_query(const ops::Attention& op, Visit visit) {
  for_each_range(op.documents.offsets, 0, [&](int64_t d, int64_t begin, int64_t end) {
    const auto [keys_begin, keys_end] = keys_of(op, d);
    for (int64_t t = begin; t < end; ++t) {
      const int64_t own_key = keys_end - (end - t), last = op.causal ? own_key : keys_end - 1;
      const int64_t first = op.causal && op.window > 0 ? std::max(keys_begin, own_key - op.window + 1) : keys_begin;
      for (int64_t h = 0; h < op.q.heads; ++h) {
        const int64_t g = h / (op.q.heads / op.k.heads);

        Values logits;
        for (int64_t j = first; j <= last; ++j) {
          logits.push_back(op.scale *
                           sum(op.q.width, [&](int64_t i) { return at(op.q, t, h, i) * at(op.k, j, g, i); }));
        }
        if (op.sinks) logits.push_back(at(op.sinks, h));
        Softmax softmax{t, h, g, first, last, {}, log_sum_exp(logits)};
        for (int64_t j = first; j <= last; ++j)
          softmax.weights.push_back(std::exp(logits[j - first] - softmax.log_sum));
        visit(softmax);
      }
    }
  });
}

// One channel of one document.
struct Filter {
  const ops::CausalConvolution& op;
  int64_t document, channel, begin, length, kept;
  Values inputs;  // the initial state, followed by the document

  double before_silu(int64_t i) const {
    const double bias = op.bias ? at(op.bias, channel) : 0.0;
    return bias + sum(kept + 1, [&](int64_t k) { return at(op.weight, channel, k) * inputs[i + k]; });
  }
};

template <class Visit>
void for_each_filter(const ops::CausalConvolution& op, Visit visit) {
  for_each_range(op.documents.offsets, 0, [&](int64_t d, int64_t begin, int64_t end) {
    for (int64_t c = 0; c < op.x.width; ++c) {
      Filter filter{op, d, c, begin, end - begin, op.weight.width - 1, {}};
      for (int64_t i = 0; i < filter.kept; ++i)
        filter.inputs.push_back(op.initial_state ? at(op.initial_state, d, i, c) : 0.0);
      for (int64_t t = begin; t < end; ++t) filter.inputs.push_back(at(op.x, t, c));
      visit(filter);
    }
  });
}

// One head's recurrence over one document.
struct Recurrence {
  Recurrence(const ops::Scan& op, int64_t document, int64_t head, int64_t begin, int64_t end)
      : op(op),
        document(document),
        head(head),
        group(head / (op.x.heads / op.b.heads)),
        rate(-std::exp(at(op.a_log, head))) {
    states.push_back(load(op.initial_state));
    for (int64_t t = begin; t < end; ++t) {
      Values state = states.back();
      const double s = step(t), decay = std::exp(s * rate);
      for (int64_t p = 0; p < op.x.width; ++p) {
        for (int64_t n = 0; n < op.b.width; ++n) {
          double& cell = state[p * op.b.width + n];
          cell = decay * cell + s * at(op.x, t, head, p) * at(op.b, t, group, n);
        }
      }
      states.push_back(std::move(state));
    }
  }

  Element cell_of(const Tensor& stored, int64_t i) const {
    return at(stored, document, head * op.x.width + i / op.b.width, i % op.b.width);
  }
  Values load(const Tensor& stored) const {
    Values state(op.x.width * op.b.width);
    for (int64_t i = 0; stored && i < std::ssize(state); ++i) state[i] = cell_of(stored, i);
    return state;
  }
  void store(const Tensor& stored, const Values& state) const {
    for (int64_t i = 0; stored && i < std::ssize(state); ++i) cell_of(stored, i) = state[i];
  }

  double raw_step(int64_t t) const { return at(op.dt, t, head) + at(op.dt_bias, head); }
  double unclamped_step(int64_t t) const { return log_sum_exp({0, raw_step(t)}); }
  double step(int64_t t) const { return std::clamp<double>(unclamped_step(t), op.least_step, op.greatest_step); }

  const ops::Scan& op;
  int64_t document, head, group;
  double rate;
  std::vector<Values> states;  // [P, N] before each token, and after the last
};

}  // namespace

void compute(const ops::Attention& op) {
  for_each_query(op, [&](const Softmax& s) {
    at(op.log_sums, s.token, s.head, 0) = s.log_sum;
    for (int64_t i = 0; i < op.v.width; ++i) {
      at(op.y, s.token, s.head, i) =
          sum(s.weights.size(), [&](int64_t j) { return s.weights[j] * at(op.v, s.first + j, s.kv_head, i); });
    }
  });
}

void compute(const ops::AttentionBackward& op) {
  const ops::Attention& f = op.forward;
  Totals dq(f.q), dk(f.k), dv(f.v);
  for_each_query(f, [&](const Softmax& s) {
    const int64_t t = s.token, h = s.head, g = s.kv_head;
    Values dweights;
    for (int64_t j = s.first; j <= s.last; ++j) {
      dweights.push_back(sum(f.v.width, [&](int64_t i) { return at(op.dy, t, h, i) * at(f.v, j, g, i); }));
    }
    const double mean = sum(dweights.size(), [&](int64_t j) { return s.weights[j] * dweights[j]; });
    if (op.dsinks) at(op.dsinks, h) += -std::exp(at(f.sinks, h) - s.log_sum) * mean;
    for (int64_t j = s.first; j <= s.last; ++j) {
      const double weight = s.weights[j - s.first], dlogit = f.scale * weight * (dweights[j - s.first] - mean);
      for (int64_t i = 0; i < f.v.width; ++i) dv(j, g, i) += weight * at(op.dy, t, h, i);
      for (int64_t i = 0; i < f.q.width; ++i) {
        dq(t, h, i) += dlogit * at(f.k, j, g, i);
        dk(j, g, i) += dlogit * at(f.q, t, h, i);
      }
    }
  });
  dq.write_to(op.dq);
  for (int64_t d = 0; d < f.documents.count(); ++d) {
    const auto [begin, end] = keys_of(f, d);
    dk.write_to(op.dk, begin, end);
    dv.write_to(op.dv, begin, end);
  }
}

void compute(const ops::CausalConvolution& op) {
  for_each_filter(op, [&](const Filter& f) {
    for (int64_t i = 0; i < f.length; ++i) at(op.y, f.begin + i, f.channel) = silu(f.before_silu(i));
    for (int64_t i = 0; op.final_state && i < f.kept; ++i) {
      at(op.final_state, f.document, i, f.channel) = f.inputs[f.length + i];
    }
  });
}

void compute(const ops::CausalConvolutionBackward& op) {
  for_each_filter(op.forward, [&](const Filter& f) {
    const int64_t c = f.channel;
    Values dinputs(f.inputs.size());
    for (int64_t i = 0; op.dfinal_state && i < f.kept; ++i)
      dinputs[f.length + i] = at(op.dfinal_state, f.document, i, c);
    for (int64_t i = 0; i < f.length; ++i) {
      const double dvalue = at(op.dy, f.begin + i, c) * silu_slope(f.before_silu(i));
      if (op.dbias) at(op.dbias, c) += dvalue;
      for (int64_t k = 0; k <= f.kept; ++k) {
        dinputs[i + k] += dvalue * at(op.forward.weight, c, k);
        if (op.dweight) at(op.dweight, c, k) += dvalue * f.inputs[i + k];
      }
    }
    for (int64_t i = 0; op.dinitial_state && i < f.kept; ++i) at(op.dinitial_state, f.document, i, c) = dinputs[i];
    for (int64_t i = 0; i < f.length; ++i) at(op.dx, f.begin + i, c) = dinputs[f.kept + i];
  });
}

void compute(const ops::Scan& op) {
  const int64_t width = op.b.width;
  for_each_range(op.documents.offsets, 0, [&](int64_t d, int64_t begin, int64_t end) {
    for (int64_t h = 0; h < op.x.heads; ++h) {
      const Recurrence r(op, d, h, begin, end);
      r.store(op.final_state, r.states.back());
      for (int64_t t = begin; t < end; ++t) {
        const Values& state = r.states[t - begin + 1];
        for (int64_t p = 0; p < op.x.width; ++p) {
          const double read = sum(width, [&](int64_t n) { return state[p * width + n] * at(op.c, t, r.group, n); });
          at(op.y, t, h, p) = read + at(op.skip, h) * at(op.x, t, h, p);
        }
      }
    }
  });
}

void compute(const ops::ScanBackward& op) {
  const ops::Scan& f = op.forward;
  Totals db(f.b), dc(f.c);
  for_each_range(f.documents.offsets, 0, [&](int64_t d, int64_t begin, int64_t end) {
    for (int64_t h = 0; h < f.x.heads; ++h) {
      const Recurrence r(f, d, h, begin, end);
      Values dstate = r.load(op.dfinal_state);
      for (int64_t t = end - 1; t >= begin; --t) {
        const double step = r.step(t), decay = std::exp(step * r.rate);
        double dstep = 0, ddecay = 0, dskip = 0;
        for (int64_t p = 0; p < f.x.width; ++p) {
          const double x = at(f.x, t, h, p), dy = at(op.dy, t, h, p);
          double dinput = 0;
          for (int64_t n = 0, cell = p * f.b.width; n < f.b.width; ++n, ++cell) {
            dstate[cell] += dy * at(f.c, t, r.group, n);
            dc(t, r.group, n) += dy * r.states[t - begin + 1][cell];
            db(t, r.group, n) += dstate[cell] * step * x;
            dinput += dstate[cell] * at(f.b, t, r.group, n);
            ddecay += dstate[cell] * r.states[t - begin][cell];
            dstate[cell] *= decay;
          }
          at(op.dx, t, h, p) = dinput * step + dy * at(f.skip, h);
          dstep += dinput * x;
          dskip += dy * x;
        }
        dstep += ddecay * decay * r.rate;
        const double draw = step == r.unclamped_step(t) ? dstep * sigmoid(r.raw_step(t)) : 0;
        at(op.ddt, t, h) = draw;
        if (op.ddt_bias) at(op.ddt_bias, h) += draw;
        if (op.da_log) at(op.da_log, h) += ddecay * decay * step * r.rate;
        if (op.dskip) at(op.dskip, h) += dskip;
      }
      r.store(op.dinitial_state, dstate);
    }
  });
  db.write_to(op.db);
  dc.write_to(op.dc);
}

}  // namespace mbridge::reference
