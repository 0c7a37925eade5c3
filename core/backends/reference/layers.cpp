// The ops that treat each token alone.
#include <numbers>

#include "core/backends/reference/formulas.hpp"

namespace mbridge::reference {
namespace {

// What a norm normalises.
double norm_input(const ops::RmsNorm& op, int64_t t, int64_t h, int64_t i) {
  const double x = at(op.sum ? op.sum : op.x, t, h, i);
  return op.gate ? x * silu(at(op.gate, t, h, i)) : x;
}

double inverse_rms(const ops::RmsNorm& op, int64_t t, int64_t h) {
  const double squares = sum(op.x.width, [&](int64_t i) { return std::pow(norm_input(op, t, h, i), 2); });
  return 1 / std::sqrt(squares / op.x.width + op.epsilon);
}

struct Slopes {
  double value, by_x, by_up;
};

Slopes activate(const ops::Activation& op, int64_t t, int64_t h, int64_t i) {
  const double x = at(op.x, t, h, i);
  if (op.kind == ops::Nonlinearity::relu_squared) return {x > 0 ? x * x : 0, x > 0 ? 2 * x : 0, 0};
  if (op.kind == ops::Nonlinearity::gelu) {
    const double below = std::erfc(-x / std::numbers::sqrt2) / 2;
    return {x * below, below + x * std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi), 0};
  }
  if (op.kind == ops::Nonlinearity::gelu_tanh) {
    const double gain = std::sqrt(2 / std::numbers::pi), bend = std::tanh(gain * (x + 0.044715 * x * x * x));
    return {x * (1 + bend) / 2, (1 + bend + x * (1 - bend * bend) * gain * (1 + 3 * 0.044715 * x * x)) / 2, 0};
  }
  const double up = at(op.up, t, h, i);
  if (op.kind == ops::Nonlinearity::swiglu) return {silu(x) * up, silu_slope(x) * up, silu(x)};
  if (op.kind == ops::Nonlinearity::sigmoid_gate) return {sigmoid(x) * up, sigmoid(x) * sigmoid(-x) * up, sigmoid(x)};
  const double limit = op.limit, a = std::min(x, limit), b = std::clamp(up, -limit, limit);
  const double gate = a * sigmoid(1.702 * a);
  return {gate * (b + 1), a == x ? silu_slope(1.702 * a) * (b + 1) : 0, b == up ? gate : 0};
}

}  // namespace

void compute(const ops::Add& op) {
  for_each(op.out, [&](int64_t t, int64_t h, int64_t i) {
    at(op.out, t, h, i) = op.scale * at(op.a, t, h, i) + (op.b ? at(op.b, t, h, i) : 0.0);
  });
}

void compute(const ops::SumHeads& op) {
  for_each(op.out, [&](int64_t t, int64_t, int64_t i) {
    at(op.out, t, i) = sum(op.x.heads, [&](int64_t h) { return at(op.x, t, h, i); });
  });
}

void compute(const ops::SumRows& op) {
  for_each_range(op.expert_offsets, op.x.rows, [&](int64_t e, int64_t begin, int64_t end) {
    for (int64_t i = 0; i < op.x.width; ++i) {
      at(op.total, e, i) += sum(end - begin, [&](int64_t t) { return at(op.x, begin + t, i); });
    }
  });
}

void compute(const ops::Embedding& op) {
  for_each(op.y, [&](int64_t t, int64_t, int64_t i) {
    const int64_t row = index_at(op.ids, t) - op.first_id;
    at(op.y, t, i) = row >= 0 && row < op.table.rows ? at(op.table, row, i) : 0.0;
  });
}

void compute(const ops::EmbeddingBackward& op) {
  for_each(op.dy, [&](int64_t t, int64_t, int64_t i) {
    const int64_t row = index_at(op.forward.ids, t) - op.forward.first_id;
    if (row >= 0 && row < op.dtable.rows) at(op.dtable, row, i) += at(op.dy, t, i);
  });
}

void compute(const ops::Linear& op) {
  const int64_t outputs = op.y.width;
  for_each_range(op.expert_offsets, op.x.rows, [&](int64_t e, int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      for (int64_t o = 0; o < outputs; ++o) {
        const double dot =
            sum(op.x.width, [&](int64_t i) { return at(op.x, t, i) * at(op.weight, e * outputs + o, i); });
        at(op.y, t, o) = op.scale * dot + (op.bias ? at(op.bias, e, o) : 0.0) + (op.accumulate ? at(op.y, t, o) : 0.0);
      }
    }
  });
}

void compute(const ops::LinearBackward& op) {
  const ops::Linear& f = op.forward;
  const int64_t outputs = op.dy.width;
  for_each_range(f.expert_offsets, f.x.rows, [&](int64_t e, int64_t begin, int64_t end) {
    for (int64_t i = 0; i < f.x.width; ++i) {
      for (int64_t t = begin; op.dx && t < end; ++t) {
        const double dot = sum(outputs, [&](int64_t o) { return at(op.dy, t, o) * at(f.weight, e * outputs + o, i); });
        at(op.dx, t, i) = f.scale * dot + (op.accumulate ? at(op.dx, t, i) : 0.0);
      }
      for (int64_t o = 0; op.dweight && o < outputs; ++o) {
        const double dot = sum(end - begin, [&](int64_t t) { return at(op.dy, begin + t, o) * at(f.x, begin + t, i); });
        at(op.dweight, e * outputs + o, i) += f.scale * dot;
      }
    }
  });
  if (op.dbias) compute(ops::SumRows{op.dy, f.expert_offsets, op.dbias});
}

void compute(const ops::Rescale& op) {
  for_each_range(op.expert_offsets, op.x.rows, [&](int64_t e, int64_t begin, int64_t end) {
    for_each(op.x.slice_rows(begin, end - begin), [&](int64_t t, int64_t, int64_t i) {
      const double factor = op.scale * at(op.magnitude, e, i) * at(op.inverse_rms, e, i);
      at(op.y, begin + t, i) = at(op.x, begin + t, i) * factor + (op.bias ? at(op.bias, e, i) : 0.0);
    });
  });
}

void compute(const ops::RescaleBackward& op) {
  const ops::Rescale& f = op.forward;
  if (op.dbias) compute(ops::SumRows{op.dy, f.expert_offsets, op.dbias});
  for_each_range(f.expert_offsets, f.x.rows, [&](int64_t e, int64_t begin, int64_t end) {
    for (int64_t i = 0; op.dmagnitude && i < f.x.width; ++i) {
      const double dot = sum(end - begin, [&](int64_t t) { return at(op.dy, begin + t, i) * at(f.x, begin + t, i); });
      at(op.dmagnitude, e, i) += f.scale * dot * at(f.inverse_rms, e, i);
    }
  });
  compute(ops::Rescale{op.dy, f.magnitude, f.inverse_rms, {}, f.expert_offsets, op.dx, f.scale});
}

void compute(const ops::Dropout& op) {
  for_each(op.y, [&](int64_t t, int64_t, int64_t i) {
    const bool dropped = ops::rounding_noise(op.seed, false, t * op.x.width + i) < op.probability;
    at(op.y, t, i) = dropped ? 0 : at(op.x, t, i) / (1.0 - op.probability);
  });
}

void compute(const ops::RmsNorm& op) {
  if (op.residual) compute(ops::Add{op.x, op.residual, op.sum});
  for_each(op.inverse_rms, [&](int64_t t, int64_t h, int64_t) {
    const double r = inverse_rms(op, t, h);
    at(op.inverse_rms, t, h, 0) = r;
    for (int64_t i = 0; i < op.x.width; ++i) {
      at(op.y, t, h, i) = norm_input(op, t, h, i) * r * at(op.weight, 0, h % op.weight.heads, i);
    }
  });
}

void compute(const ops::RmsNormBackward& op) {
  const ops::RmsNorm& f = op.forward;
  for_each(f.inverse_rms, [&](int64_t t, int64_t h, int64_t) {
    const double r = inverse_rms(f, t, h);
    const auto normed = [&](int64_t i) { return norm_input(f, t, h, i) * r; };
    const auto dnormed = [&](int64_t i) { return at(op.dy, t, h, i) * at(f.weight, 0, h % f.weight.heads, i); };
    const double along = sum(f.x.width, [&](int64_t i) { return dnormed(i) * normed(i); }) / f.x.width;
    for (int64_t i = 0; i < f.x.width; ++i) {
      if (op.dweight) at(op.dweight, 0, h % f.weight.heads, i) += at(op.dy, t, h, i) * normed(i);
      const double du = r * (dnormed(i) - normed(i) * along);
      if (f.gate) at(op.dgate, t, h, i) = du * at(f.x, t, h, i) * silu_slope(at(f.gate, t, h, i));
      at(op.dx, t, h, i) = du * (f.gate ? silu(at(f.gate, t, h, i)) : 1) + (op.dsum ? at(op.dsum, t, h, i) : 0.0);
    }
  });
}

void compute(const ops::Centre& op) {
  for_each(op.x.slice_columns(0, 1), [&](int64_t t, int64_t h, int64_t) {
    const double mean = sum(op.x.width, [&](int64_t i) { return at(op.x, t, h, i); }) / op.x.width;
    for (int64_t i = 0; i < op.x.width; ++i) at(op.y, t, h, i) = at(op.x, t, h, i) - mean;
  });
}

void compute(const ops::Rope& op) {
  const int64_t half = op.x.width / 2;
  for_each(op.x.slice_columns(0, half), [&](int64_t t, int64_t h, int64_t pair) {
    const int64_t position = index_at(op.positions, t);
    const double cos = at(op.table, position, pair), sin = at(op.table, position, half + pair) * (op.inverse ? -1 : 1);
    const int64_t i = op.interleaved ? 2 * pair : pair, j = op.interleaved ? i + 1 : i + half;
    const double a = at(op.x, t, h, i), b = at(op.x, t, h, j);
    at(op.y, t, h, i) = a * cos - b * sin;
    at(op.y, t, h, j) = b * cos + a * sin;
  });
}

void compute(const ops::Activation& op) {
  for_each(op.y, [&](int64_t t, int64_t h, int64_t i) { at(op.y, t, h, i) = activate(op, t, h, i).value; });
}

void compute(const ops::ActivationBackward& op) {
  for_each(op.dy, [&](int64_t t, int64_t h, int64_t i) {
    const Slopes slopes = activate(op.forward, t, h, i);
    const double dy = at(op.dy, t, h, i);
    at(op.dx, t, h, i) = dy * slopes.by_x;
    if (op.dup) at(op.dup, t, h, i) = dy * slopes.by_up;
  });
}

}  // namespace mbridge::reference
