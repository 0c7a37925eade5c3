#include "core/parallel/launch.hpp"

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/module.hpp"
#include "core/base/text.hpp"

namespace mbridge {
namespace {

int64_t first_set(std::initializer_list<const char*> variables, int64_t otherwise) {
  for (const char* name : variables) {
    if (const auto value = environment(name)) return parse_integer(*value).value_or(otherwise);
  }
  return otherwise;
}

}  // namespace

int launched_ranks() {
  if (environment("MBRIDGE_ALONE")) return 1;
  // Not SLURM_NTASKS, which a batch script also has when it runs one process by itself.
  return static_cast<int>(first_set({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}, 1));
}

std::unique_ptr<Team> join_team() {
  const int ranks = launched_ranks();
  if (ranks <= 1) return std::make_unique<Team>();
  // Said first, since MPI waits without end for ranks that never come.
  constexpr std::string_view kOtherwise = "If only this one runs mbridge, set MBRIDGE_ALONE=1.";
  if (first_set({"OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}, 0) == 0)
    log::info("joining {} ranks. {}", ranks, kOtherwise);
  std::unique_ptr<Team> team;
  try {
    team.reset(load_module<Team*()>("mpi", "mbridge_join_mpi_team")());
  } catch (const Error& error) {
    fail("{} ranks were started, and they need Open MPI to share the job: {}", ranks, error.what());
  }
  if (team->size() != ranks) {
    fail("{} ranks were started, but Open MPI joins {}. Use its own mpirun, or srun --mpi=pmix. {}", ranks,
         team->size(), kOtherwise);
  }
  return team;
}

}  // namespace mbridge
