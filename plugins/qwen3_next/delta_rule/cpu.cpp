// A task is one key head of one document, so that its rows stay in the cache from step to step.
#include <algorithm>
#include <cstdlib>

#include "steps.hpp"

namespace delta_rule {
namespace {

using Floats4 = float __attribute__((vector_size(16)));
void run_baseline(const Job& job) { run_steps<Tile<Floats4, 4>>(job, InOrder()); }

#ifdef __x86_64__
using Floats8 = float __attribute__((vector_size(32)));
using Floats16 = float __attribute__((vector_size(64)));
__attribute__((target("avx2,fma"))) void run_avx2(const Job& job) { run_steps<Tile<Floats8, 4>>(job, InOrder()); }
__attribute__((target("avx512f,avx512bw,fma"))) void run_avx512(const Job& job) {
  run_steps<Tile<Floats16, 4>>(job, InOrder());
}
#endif

// The widest that the processor has, and that mbridge's own switch allows.
auto choose_variant() {
#ifdef __x86_64__
  const char* asked = std::getenv("MBRIDGE_CPU_KERNELS");
  const std::string limit = asked != nullptr ? asked : "";
  if (limit == "baseline" || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return run_baseline;
  return limit != "avx2" && __builtin_cpu_supports("avx512bw") ? run_avx512 : run_avx2;
#else
  return run_baseline;
#endif
}

Job part_of(Job job, int64_t document, int64_t first_token, int64_t tokens, int64_t key) {
  const int64_t group = job.group(), first = key * group;
  for (int i = 0; i < kInputs; ++i) {
    for (mb_tensor* x : {&job.inputs[i], &job.input_gradients[i]})
      *x = i <= kKey ? slice(*x, first_token, tokens, key, 1) : slice(*x, first_token, tokens, first, group);
  }
  for (mb_tensor* x : {&job.result, &job.saved, &job.result_gradient})
    *x = slice(*x, first_token, tokens, first, group);
  for (mb_tensor* x : {&job.state, &job.shares}) *x = slice(*x, document, 1, first, group);
  for (mb_tensor& x : job.parameters) x = slice(x, 0, 1, first, group);
  job.documents = 1;
  return job;
}

int64_t floats_of_a_thread(const mb_run& run) {
  return part_of(whole_job(run), 0, 0, std::min(run.longest, run.inputs[kKey].rows), 0).lay_out(nullptr);
}

}  // namespace

size_t cpu_workspace(const mb_run& run) {
  return (floats_of_shares(run) + run.threads * floats_of_a_thread(run)) * sizeof(float);
}

void run_on_cpu(const mb_run& run) {
  static const auto run_job = choose_variant();
  const Job whole = whole_job(run);
  const int64_t room = floats_of_a_thread(run);
  parallel(run, run.documents * whole.key_heads(), [&](int64_t task, int thread) {
    const int64_t document = task / whole.key_heads();
    const int32_t offsets[] = {0, run.offsets[document + 1] - run.offsets[document]};
    Job job = part_of(whole, document, run.offsets[document], offsets[1], task % whole.key_heads());
    job.offsets = offsets;
    job.lay_out(memory_for_rows(run) + thread * room);
    run_job(job);
  });
  sum_shares(run, InOrder());
}

}  // namespace delta_rule
