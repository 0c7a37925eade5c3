#pragma once

#include <functional>

#include "apps/mbridge/swift_models.hpp"

namespace mbridge::app::swift {

// The native commands that do what one of ms-swift's does.
struct Plan {
  std::vector<Words> steps;
  std::function<void()> before = [] {};
  // Gives the output ms-swift's layout, once the steps have succeeded. Returns an exit status.
  std::function<int()> after;
  std::vector<Words> shown_after;  // stands for the commands that `after` runs
  Path scratch;                    // removed at the end
};

Plan plan_export(Flags& flags);
Plan plan_training(Flags& flags);

// Runs one native command as a child, which gets our signals, and returns its exit status.
int run_step(const Words& words);
bool was_asked_to_stop();

// The words as a shell needs them, after `mbridge`.
std::string command_line(const Words& words);

}  // namespace mbridge::app::swift
