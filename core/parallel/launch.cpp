#include "core/parallel/launch.hpp"

#include "core/base/error.hpp"
#include "core/base/module.hpp"
#include "core/base/text.hpp"

namespace mbridge {
namespace {

// Not SLURM_NTASKS, which a batch script also has when it runs one process by itself.
int64_t launched_ranks() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const auto value = environment(name)) return parse_integer(*value).value_or(1);
  }
  return 1;
}

}  // namespace

std::unique_ptr<Team> join_team() {
  const int64_t ranks = launched_ranks();
  if (ranks <= 1) return std::make_unique<Team>();
  std::unique_ptr<Team> team;
  try {
    team.reset(load_module<Team*()>("mpi", "mbridge_join_mpi_team")());
  } catch (const Error& error) {
    fail("{} ranks were started, and they need Open MPI to share the job: {}", ranks, error.what());
  }
  if (team->size() != ranks) {
    fail("{} ranks were started, but Open MPI joins {}. Use its own mpirun, or srun --mpi=pmix.", ranks, team->size());
  }
  return team;
}

}  // namespace mbridge
