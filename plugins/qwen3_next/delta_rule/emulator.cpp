// The GPU's threads share nothing, so running them one by one gives its result.
#include "steps.hpp"

namespace delta_rule {

size_t gpu_workspace(const mb_run& run) {
  return (floats_of_shares(run) + whole_job(run).lay_out(nullptr)) * sizeof(float);
}

void run_on_emulator(const mb_run& run) { run_by_lanes(run, InOrder()); }

}  // namespace delta_rule
