#pragma once

#include "apps/mbridge/command.hpp"
#include "core/train/job.hpp"

// `train --dry-run`.
namespace mbridge::app {

struct DryRunFlags {
  bool is_asked = false;
  int64_t ranks = 0;
  uint64_t memory = 0;

  void add_to(Command& command);
};

int dry_run(const train::Job& job, const DryRunFlags& flags, int processes, const std::string& device, bool as_json);

}  // namespace mbridge::app
