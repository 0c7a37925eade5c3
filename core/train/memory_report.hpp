#pragma once

#include "core/graph/executor.hpp"

namespace mbridge::train {

// "3.31 GB: weights 269 MB, gradients 538 MB, ..."
std::string describe_memory(const graph::Executor& executor);

// Fails unless a plan fits beside those of the ranks that share the device's memory. `advice` is asked only then.
void require_room(const graph::Executor& executor, int neighbours, const std::function<std::string()>& advice);

}  // namespace mbridge::train
