#pragma once

#include "definition.hpp"

namespace delta_rule {

using namespace mbridge::sdk;

constexpr int kMostLanes = 64;

// The decay's gradient is a running sum whose terms nearly cancel, so it starts afresh from S once in so many tokens.
constexpr int kAnchorPeriod = 64;

// Working memory: a row of floats for each head and token.
struct Rows {
  float* data;
  int64_t count, width;

  MB_INLINE float* operator()(int64_t head, int64_t row) const { return data + (head * count + row) * width; }
};

// The columns of Job::gates.
enum Gate { kDecay, kStrength, kLogDecay, kLogDecaySlope, kLogDecayChange, kGates };

// Some heads of some documents. On the GPU that is all of them, and on the CPU one key head of one document.
struct Job {
  mb_tensor inputs[kInputs], parameters[2], result, saved, state;
  mb_tensor result_gradient, input_gradients[kInputs];
  mb_tensor shares;  // [documents, heads, 2], of the parameters' gradients
  const int32_t* offsets;
  int64_t documents;
  bool backward;

  // By key head.
  Rows q, k, inverse_lengths;
  // By value head. u is sigmoid(beta) r, and an anchor is S^T.
  Rows gates, v, u, dy, dv, dq, dk, anchors;

  MB_INLINE int64_t tokens() const { return inputs[kKey].rows; }
  MB_INLINE int64_t key_heads() const { return inputs[kKey].heads; }
  MB_INLINE int64_t heads() const { return inputs[kValue].heads; }
  MB_INLINE int64_t group() const { return heads() / key_heads(); }
  MB_INLINE int key_width() const { return static_cast<int>(inputs[kKey].width); }
  MB_INLINE int value_width() const { return static_cast<int>(inputs[kValue].width); }

  // Gives the rows their places from `memory` on, which may be null, and returns the number of floats.
  int64_t lay_out(float* memory) {
    int64_t used = 0;
    const auto take = [&](int64_t head_count, int64_t count, int64_t width) {
      const Rows rows{memory != nullptr ? memory + used : nullptr, count, width};
      used += padded(head_count * count * width);
      return rows;
    };
    const int64_t keys = padded(key_width()), values = padded(value_width());
    q = take(key_heads(), tokens(), keys);
    k = take(key_heads(), tokens(), keys);
    inverse_lengths = take(key_heads(), tokens(), 2);
    gates = take(heads(), tokens(), kGates);
    v = take(heads(), tokens(), values);
    if (!backward) return used;
    for (Rows* each : {&u, &dy, &dv}) *each = take(heads(), tokens(), values);
    for (Rows* each : {&dq, &dk}) *each = take(heads(), tokens(), keys);
    anchors = take(heads(), tokens() / kAnchorPeriod, value_width() * keys);
    return used;
  }

  static int64_t padded(int64_t count) { return (count + kMostLanes - 1) / kMostLanes * kMostLanes; }
};

// The shares lie at the start of the workspace, and rows after them.
inline int64_t floats_of_shares(const mb_run& run) { return Job::padded(run.documents * run.inputs[kValue].heads * 2); }
inline float* memory_for_rows(const mb_run& run) { return static_cast<float*>(run.workspace) + floats_of_shares(run); }

// All of a run, before its rows are laid out.
inline Job whole_job(const mb_run& run) {
  Job job{};
  job.backward = run.backward != 0;
  for (int i = 0; i < kInputs; ++i) {
    job.inputs[i] = run.inputs[i];
    if (job.backward) job.input_gradients[i] = run.input_gradients[i];
  }
  for (const int p : {kALog, kDtBias}) job.parameters[p] = run.parameters[p];
  job.result = run.result;
  job.saved = run.saved;
  job.state = run.state;
  job.result_gradient = run.result_gradient;
  job.shares = {run.workspace, MB_F32, run.documents, job.heads(), 2, 2 * job.heads(), 2};
  job.offsets = run.offsets;
  job.documents = run.documents;
  return job;
}

}  // namespace delta_rule
