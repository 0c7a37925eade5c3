#include "core/backends/cpu/kernels/shared_ops.hpp"
#include "core/base/error.hpp"

namespace mbridge::cpu {
namespace {

float largest_in(Row row) {
  Floats even = all(-INFINITY), odd = even;
  for (int64_t i = 0; i < row.width(); i += 2 * int64_t{lanes}) {
    even = max(row.padded(i, -INFINITY), even);
    odd = max(row.padded(i + lanes, -INFINITY), odd);
  }
  return max_of(max(even, odd));
}

// Stores exp(logit - top), and returns the sum.
float exponentiate(Row logits, float top, float* powers) {
  constexpr int64_t block = 4096;  // short sums in fp32 stay accurate
  double total = 0;
  for (int64_t begin = 0; begin < logits.width(); begin += block) {
    Floats sums{};
    for (int64_t i = begin, end = std::min(logits.width(), begin + block); i < end; i += lanes) {
      const Floats power = exp(logits.padded(i, -INFINITY) - top);
      store(powers + i, power);
      sums += power;
    }
    total += sum_of(sums);
  }
  return static_cast<float>(total);
}

void score_token(const ops::CrossEntropy& op, int64_t t, float* powers) {
  const Row logits(op.logits, t), dlogits(op.dlogits, t);
  const float top = op.log_sums_given ? op.log_sums.at<float>()[t] : largest_in(logits);
  const float own_total = exponentiate(logits, top, powers), total = op.log_sums_given ? 1 : own_total;
  if (op.log_sums) op.log_sums.at<float>()[t] = top + std::log(total);
  const int64_t label = op.labels.at<int32_t>()[t], column = label - op.first_id;
  const bool here = column >= 0 && column < logits.width();
  op.losses.at<float>()[t] = here ? top - logits.element(column) + std::log(total) : 0;
  if (label < 0) return dlogits.clear();
  if (here) powers[column] -= total;
  dlogits.fill([=, scale = op.gradient_scale / total](int64_t i) { return scale * load(powers + i); });
}

// Finds the next tokens that carry a loss, up to `most`, and gives those that it passes their zeros.
int64_t find_labelled(const ops::LinearCrossEntropy& op, int64_t& next, int64_t most, int64_t* tokens) {
  int64_t count = 0;
  for (; next < op.x.rows && count < most; ++next) {
    if (op.labels.at<int32_t>()[next] >= 0) {
      tokens[count++] = next;
    } else {
      op.losses.at<float>()[next] = 0;
      Row(op.dx, next).clear();
    }
  }
  return count;
}

}  // namespace

template <>
void compute(Context& context, const ops::CrossEntropy& op) {
  require_floats(op.logits);
  const Context::Scope scope(context);
  const PerThread powers = context.scratch_per_thread(DType::f32, 1, op.logits.width);
  context.parallel_spans(op.logits.rows, op.logits.width, [&](Span tokens, int thread) {
    for (int64_t t = tokens.begin; t < tokens.end; ++t) score_token(op, t, powers[thread].at<float>());
  });
}

// Only tokens with a label reach the head, which in fine-tuning saves much of its work.
template <>
void compute(Context& context, const ops::LinearCrossEntropy& op) {
  if (op.chunk_tokens < 1) fail("chunk_tokens must be positive, not {}", op.chunk_tokens);
  const int64_t most = std::min(op.chunk_tokens, op.x.rows), ids = op.weight.rows;
  const Tensor inputs = context.scratch_matrix(op.x.dtype, most, op.x.width);
  // Vocabularies are multiples of large powers of two, which as a stride would use few of the cache's sets.
  const Tensor all_logits = context.scratch_matrix(op.x.dtype, most, round_up(ids, 32) | 32);
  auto* tokens = context.scratch<int64_t>(most);
  const Tensor labels = context.scratch_matrix(DType::i32, 1, most),
               losses = context.scratch_matrix(DType::f32, 1, most);

  const auto run_chunk = [&](int64_t count) {
    const Tensor x = inputs.slice_rows(0, count), logits = corner_of(all_logits, count, ids);
    for_each_row(context, x, [&](int64_t i, int64_t) {
      Row(x, i).assign(Row(op.x, tokens[i]));
      labels.at<int32_t>()[i] = op.labels.at<int32_t>()[tokens[i]];
    });
    const ops::Linear head{.x = x, .weight = op.weight, .y = logits};
    compute(context, head);
    compute(context,
            ops::CrossEntropy{logits, labels, {}, losses, op.dx || op.dweight ? logits : Tensor{}, op.gradient_scale});
    compute(context, ops::LinearBackward{head, logits, {}, op.dweight});
    if (op.dx) compute(context, ops::LinearBackward{head, logits, x});
    for_each_row(context, x, [&](int64_t i, int64_t) {
      Row(op.dx, tokens[i]).assign(Row(x, i));
      op.losses.at<float>()[tokens[i]] = losses.at<float>()[i];
    });
  };
  if (context.preparing()) return run_chunk(most);
  const int32_t* all_labels = op.labels.at<int32_t>();
  const int64_t labelled = std::count_if(all_labels, all_labels + op.x.rows, [](int32_t label) { return label >= 0; });
  const int64_t chunk = labelled > 0 ? ceil_div(labelled, ceil_div(labelled, most)) : 1;
  for (int64_t next = 0; next < op.x.rows;) run_chunk(find_labelled(op, next, chunk, tokens));
}

}  // namespace mbridge::cpu
