// FP8 products, the loss and the optimizer.
#include "core/backends/reference/formulas.hpp"

namespace mbridge::reference {
namespace {

float scale_to_fit(float amax, DType format) {
  return std::max(amax / (format == DType::f8_e4m3 ? 448.0F : 57344.0F), std::numeric_limits<float>::min());
}

// `x(row, column)` is the value to encode. Scales are rounded to fp32 at each step, as they decide the codes.
template <class Source>
void quantize(Source x, const ops::Quantized& out, const Tensor& amax_history) {
  const int64_t rows = out.codes.rows, width = out.codes.width;
  const bool blocks = out.scaling == ops::Scaling::row_blocks || out.scaling == ops::Scaling::tiles;
  const int64_t block_width = blocks ? ops::scale_block : width;
  const int64_t block_rows = !blocks ? rows : out.scaling == ops::Scaling::tiles ? ops::scale_block : 1;
  for (int64_t top = 0; top < rows; top += block_rows) {
    for (int64_t left = 0; left < width; left += block_width) {
      const Tensor block = out.codes.slice_rows(top, std::min(block_rows, rows - top))
                               .slice_columns(left, std::min(block_width, width - left));
      float amax = 0;
      for_each(block,
               [&](int64_t r, int64_t, int64_t c) { amax = std::max<float>(amax, std::abs(x(top + r, left + c))); });
      float& scale = ops::scale_of(out, top, left);
      if (out.scaling == ops::Scaling::delayed) {
        at(amax_history, 0) = std::max<double>(at(amax_history, 0), amax);
      } else {
        scale = amax > 0 ? scale_to_fit(amax, out.codes.dtype) : 1;
        if (blocks) scale = std::exp2(std::ceil(std::log2(double{scale})));
      }
      for_each(block, [&](int64_t r, int64_t, int64_t c) { at(block, r, c) = x(top + r, left + c) * (1 / scale); });
    }
  }
}

double value_of(const ops::Quantized& matrix, int64_t row, int64_t column) {
  return at(matrix.codes, row, column) * ops::scale_of(matrix, row, column);
}

struct DivergenceTerm {
  double p, loss, pull;
};

DivergenceTerm term_of(const ops::Divergence& op, int64_t t, int64_t i) {
  const double p = std::exp(at(op.logits, t, i) - at(op.log_sums, t)),
               q = std::exp(at(op.teacher_logits, t, i) - at(op.teacher_log_sums, t)), beta = op.beta;
  if (beta == 0) return {p, q * std::log(q / p), -q};
  if (beta == 1) return {p, p * std::log(p / q), p * std::log(p / q)};
  const double m = (1 - beta) * p + beta * q, own = (1 - beta) * p * std::log(p / m);
  return {p, own + beta * q * std::log(q / m), own};
}

}  // namespace

void compute(const ops::Quantize& op) {
  const auto x = [&](int64_t row, int64_t column) -> double { return at(op.x, row, column); };
  if (op.out.codes) quantize(x, op.out, op.amax_history);
  if (op.transposed.codes) quantize([&](int64_t r, int64_t c) { return x(c, r); }, op.transposed, op.amax_history);
}

void compute(const ops::UpdateScales& op) {
  for (int64_t i = 0; i < op.amax_history.rows; ++i) {
    float* history = op.amax_history.at<float>(i);
    const int64_t steps = op.amax_history.width;
    const float amax = *std::max_element(history, history + steps);
    const bool finite = std::all_of(history, history + steps, [](float value) { return std::isfinite(value); });
    if (finite && amax > 0) at(op.scales, i) = std::ldexp(scale_to_fit(amax, op.format), op.margin);
    std::copy_backward(history, history + steps - 1, history + steps);
    history[0] = 0;
  }
}

void compute(const ops::QuantizedProduct& op) {
  for_each(op.out, [&](int64_t m, int64_t, int64_t n) {
    const double dot = sum(op.a.codes.width, [&](int64_t k) { return value_of(op.a, m, k) * value_of(op.b, n, k); });
    at(op.out, m, n) = dot + (op.bias ? at(op.bias, n) : 0.0) + (op.accumulate ? at(op.out, m, n) : 0.0);
  });
}

void compute(const ops::CrossEntropy& op) {
  const int64_t ids = op.logits.width;
  for (int64_t t = 0; t < op.logits.rows; ++t) {
    Values logits(ids);
    for (int64_t i = 0; i < ids; ++i) logits[i] = at(op.logits, t, i);
    const double log_sum = op.log_sums_given ? at(op.log_sums, t) : log_sum_exp(logits);
    if (op.log_sums) at(op.log_sums, t) = log_sum;
    const int64_t label = index_at(op.labels, t), column = label - op.first_id;
    at(op.losses, t) = column >= 0 && column < ids ? log_sum - logits[column] : 0;
    for (int64_t i = 0; op.dlogits && i < ids; ++i) {
      at(op.dlogits, t, i) =
          label < 0 ? 0 : op.gradient_scale * (std::exp(logits[i] - log_sum) - (i == column ? 1 : 0));
    }
  }
}

void compute(const ops::LinearCrossEntropy& op) {
  Values values(op.x.rows * op.weight.rows);
  const Tensor logits = Tensor::dense(values.data(), DType::f64, op.x.rows, 1, op.weight.rows);
  const ops::Linear head{.x = op.x, .weight = op.weight, .y = logits};
  compute(head);
  compute(ops::CrossEntropy{logits, op.labels, {}, op.losses, logits, op.gradient_scale});
  compute(ops::LinearBackward{head, logits, op.dx, op.dweight});
}

void compute(const ops::Divergence& op) {
  for (int64_t t = 0; t < op.logits.rows; ++t) {
    at(op.losses, t) = sum(op.logits.width, [&](int64_t i) { return term_of(op, t, i).loss; });
    at(op.pulls, t) = sum(op.logits.width, [&](int64_t i) { return term_of(op, t, i).pull; });
  }
}

void compute(const ops::DivergenceBackward& op) {
  for_each(op.dlogits, [&](int64_t t, int64_t, int64_t i) {
    const DivergenceTerm term = term_of(op.forward, t, i);
    at(op.dlogits, t, i) = op.gradient_scale * (term.pull - term.p * at(op.forward.pulls, t));
  });
}

void compute(const ops::SumSquares& op) {
  at(op.total, 0) += sum(op.x.width, [&](int64_t i) { return std::pow(at(op.x, i), 2); });
}

void compute(const ops::SplitMaster& op) {
  for (int64_t i = 0; i < op.master.width; ++i) {
    const int64_t bits = bits_of(op.master.at<float>()[i]), nearest = (bits + 0x8000) / 0x10000;
    op.weight.at<BFloat16>()[i].bits = static_cast<uint16_t>(nearest);
    at(op.remainder, i) = bits - nearest * 0x10000;
  }
}

void compute(const ops::JoinMaster& op) {
  for (int64_t i = 0; i < op.master.width; ++i) {
    const int64_t bits = int64_t{op.weight.at<BFloat16>()[i].bits} * 0x10000 + op.remainder.at<int16_t>()[i];
    at(op.master, i) = float_from_bits(static_cast<uint32_t>(bits));
  }
}

void compute(const ops::AdamW& op) {
  std::vector<float> joined(op.weight.width);
  const Tensor master = op.remainder ? Tensor::dense(joined.data(), DType::f32, 1, 1, op.weight.width) : op.weight;
  if (op.remainder) compute(ops::JoinMaster{op.weight, op.remainder, master});
  const double norm = op.gradient_scale * std::sqrt(at(op.sum_squares, 0));
  const double clip = op.max_norm > 0 ? std::min(1.0, op.max_norm / (norm + 1e-6)) : 1;
  for (int64_t i = 0; i < master.width; ++i) {
    const double gradient = at(op.gradient, i) * op.gradient_scale * clip;
    at(op.gradient, i) = 0;
    if (!std::isfinite(norm)) continue;
    at(op.mean, i) = op.beta1 * at(op.mean, i) + (1.0 - op.beta1) * gradient;
    at(op.variance, i) = op.beta2 * at(op.variance, i) + (1.0 - op.beta2) * gradient * gradient;
    const double mean = at(op.mean, i) / (1 - std::pow(op.beta1, op.step));
    const double variance = at(op.variance, i) / (1 - std::pow(op.beta2, op.step));
    at(master, i) += -op.learning_rate * (op.weight_decay * at(master, i) + mean / (std::sqrt(variance) + op.epsilon));
  }
  if (op.remainder) compute(ops::SplitMaster{master, op.weight, op.remainder});
}

}  // namespace mbridge::reference
