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

// Calls visit(token, channel, first tap inside the document, value before the silu).
template <class Visit>
void for_each_filtered(const ops::CausalConvolution& op, Visit visit) {
  const int64_t taps = op.weight.width;
  for_each_range(op.documents.offsets, 0, [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      for (int64_t c = 0; c < op.x.width; ++c) {
        const int64_t first = std::max<int64_t>(0, taps - 1 - (t - begin));
        double value = op.bias ? at(op.bias, c) : 0.0;
        for (int64_t k = first; k < taps; ++k) value += at(op.weight, c, k) * at(op.x, t - (taps - 1) + k, c);
        visit(t, c, first, value);
      }
    }
  });
}

// One head's recurrence over one document.
struct Recurrence {
  Recurrence(const ops::Scan& op, int64_t head, int64_t begin, int64_t end)
      : op(op), head(head), group(head / (op.x.heads / op.b.heads)), rate(-std::exp(at(op.a_log, head))) {
    states.emplace_back(op.x.width * op.b.width);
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

  double raw_step(int64_t t) const { return at(op.dt, t, head) + at(op.dt_bias, head); }
  double unclamped_step(int64_t t) const { return log_sum_exp({0, raw_step(t)}); }
  double step(int64_t t) const { return std::clamp<double>(unclamped_step(t), op.least_step, op.greatest_step); }

  const ops::Scan& op;
  int64_t head, group;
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
  for_each_filtered(op, [&](int64_t t, int64_t c, int64_t, double value) { at(op.y, t, c) = silu(value); });
}

void compute(const ops::CausalConvolutionBackward& op) {
  const ops::CausalConvolution& f = op.forward;
  Totals dx(f.x);
  for_each_filtered(f, [&](int64_t t, int64_t c, int64_t first, double value) {
    const double dvalue = at(op.dy, t, c) * silu_slope(value);
    if (op.dbias) at(op.dbias, c) += dvalue;
    for (int64_t k = first; k < f.weight.width; ++k) {
      const int64_t source = t - (f.weight.width - 1) + k;
      dx(source, 0, c) += dvalue * at(f.weight, c, k);
      if (op.dweight) at(op.dweight, c, k) += dvalue * at(f.x, source, c);
    }
  });
  dx.write_to(op.dx);
}

void compute(const ops::Scan& op) {
  const int64_t width = op.b.width;
  for_each_range(op.documents.offsets, 0, [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t h = 0; h < op.x.heads; ++h) {
      const Recurrence r(op, h, begin, end);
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
  for_each_range(f.documents.offsets, 0, [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t h = 0; h < f.x.heads; ++h) {
      const Recurrence r(f, h, begin, end);
      Values dstate(r.states[0].size());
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
    }
  });
  db.write_to(op.db);
  dc.write_to(op.dc);
}

}  // namespace mbridge::reference
