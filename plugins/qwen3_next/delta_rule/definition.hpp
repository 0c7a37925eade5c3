#pragma once

#include "mbridge/own_op.hpp"

// The gated delta rule. Each head of each document has a memory S [K, V], which starts at zero. For each token:
//
//   k = key / |key|,   q = query / |query| / sqrt(K),   decay = exp(-exp(a_log) softplus(alpha + dt_bias))
//   r = value - decay S^T k,   S = decay S + sigmoid(beta) k r^T,   y = S^T q
//
// Queries and keys may have fewer heads than the rest. alpha and beta have one column for each head.
namespace delta_rule {

constexpr const char* kName = "qwen3_next.gated_delta_rule";

enum Input { kQuery, kKey, kValue, kBeta, kAlpha, kInputs };
enum Parameter { kALog, kDtBias };

constexpr float kEpsilon = 1e-6F;  // added to a squared length
constexpr int kWidestHead = 256;

mbridge::sdk::OwnOp definition();

void run_reference(const mb_run& run);

size_t cpu_workspace(const mb_run& run);
void run_on_cpu(const mb_run& run);

size_t gpu_workspace(const mb_run& run);
void run_on_cuda(const mb_run& run);
void run_on_emulator(const mb_run& run);

}  // namespace delta_rule
