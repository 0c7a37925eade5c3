#pragma once

#include <memory>

#include "core/base/team.hpp"

namespace mbridge {

// How many processes mpirun or srun started for this job; 1 without a launcher.
int launched_ranks();

// The ranks that `mpirun` or `srun` started together with this one, or else a team of one. MPI is loaded only then.
std::unique_ptr<Team> join_team();

}  // namespace mbridge
