// Moving tokens to their experts and back.
#include <numeric>
#include <tuple>

#include "core/backends/cpu/kernels/shared_ops.hpp"
#include "core/precision/formats.hpp"

namespace mbridge::cpu {
namespace {

// Calls visit(j, slot) for each of a token's choices that has a row, while the next choice's rows are fetched.
template <class Visit>
MBRIDGE_INLINE void for_each_slot(const Tensor& slots, int64_t t, std::initializer_list<const Tensor*> fetched,
                                  const Visit& visit) {
  const int32_t* own = slots.at<int32_t>(t);
  for (int64_t j = 0; j < slots.width; ++j) {
    const int32_t next = j + 1 < slots.width ? own[j + 1] : t + 1 < slots.rows ? *slots.at<int32_t>(t + 1) : -1;
    for (const Tensor* rows : fetched) {
      if (next >= 0) Row(*rows, next).prefetch();
    }
    if (own[j] >= 0) visit(j, own[j]);
  }
}

}  // namespace

template <>
void compute(Context& context, const ops::KeepHeaviest& op) {
  auto* order = context.scratch<int32_t>(op.experts.count());
  if (context.preparing()) return;
  const int32_t* experts = op.experts.at<int32_t>();
  const int64_t choices = op.tokens * op.experts.width;
  // Bits rise with the weight, and unlike floats keep their order beside a NaN.
  const auto key = [&](int32_t i) { return std::tuple(experts[i], ~bits_of(op.weights.at<float>()[i]), i); };
  std::iota(order, order + choices, 0);
  std::sort(order, order + choices, [&](int32_t a, int32_t b) { return key(a) < key(b); });
  std::fill_n(op.kept.at<int32_t>(), op.kept.count(), -1);
  for (int64_t i = 0; i < choices; ++i) {
    if (i < op.capacity || experts[order[i - op.capacity]] != experts[order[i]])
      op.kept.at<int32_t>()[order[i]] = experts[order[i]];
  }
}

// A counting sort.
template <>
void compute(Context& context, const ops::PlanDispatch& op) {
  const int64_t experts = op.counts.width;
  auto* next_slots = context.scratch<int32_t>(experts);
  if (context.preparing()) return;
  int32_t *counts = op.counts.at<int32_t>(), *offsets = op.expert_offsets.at<int32_t>();
  const auto for_each_local_choice = [&](const auto& visit) {
    for (int64_t t = 0; t < op.experts.rows; ++t) {
      for (int64_t j = 0; j < op.experts.width; ++j) {
        const int64_t e = int64_t{op.experts.at<int32_t>(t)[j]} - op.first_expert;
        op.slots.at<int32_t>(t)[j] = e >= 0 && e < experts ? visit(e) : -1;
      }
    }
  };
  std::fill_n(counts, experts, 0);
  for_each_local_choice([&](int64_t e) { return ++counts[e]; });
  offsets[0] = 0;
  for (int64_t e = 0; e < experts; ++e) offsets[e + 1] = offsets[e] + std::min(counts[e], op.capacity);
  std::copy_n(offsets, experts, next_slots);
  for_each_local_choice([&](int64_t e) { return next_slots[e] < offsets[e + 1] ? next_slots[e]++ : -1; });
}

template <>
void compute(Context& context, const ops::Dispatch& op) {
  for_each_row(context, op.x, [&](int64_t t, int64_t) {
    for_each_slot(op.slots, t, {&op.rows}, [&](int64_t, int32_t slot) { Row(op.rows, slot).assign(Row(op.x, t)); });
  });
}

template <>
void compute(Context& context, const ops::Combine& op) {
  require_floats(op.y);
  const PerThread totals = context.scratch_per_thread(DType::f32, 1, op.y.width);
  context.parallel_spans(op.y.rows, op.slots.width * op.y.width, [&](Span tokens, int thread) {
    const Row total(totals[thread]);
    for (int64_t t = tokens.begin; t < tokens.end; ++t) {
      total.assign(Row(op.addend, t));
      for_each_slot(op.slots, t, {&op.rows}, [&](int64_t j, int32_t slot) {
        total.add(Row(op.rows, slot), op.weights ? op.weights.at<float>(t)[j] : 1);
      });
      Row(op.y, t).assign(total);
    }
  });
}

template <>
void compute(Context& context, const ops::CombineBackward& op) {
  const ops::Combine& f = op.forward;
  for_each_row(context, op.dy, [&](int64_t t, int64_t) {
    const Row dy(op.dy, t);
    Row(op.dweights, t).clear();
    for_each_slot(f.slots, t, {&f.rows, &op.drows}, [&](int64_t j, int32_t slot) {
      op.dweights.at<float>(t)[j] = dot(dy, Row(f.rows, slot));
      Row(op.drows, slot).assign(dy, f.weights.at<float>(t)[j]);
    });
  });
}

}  // namespace mbridge::cpu
