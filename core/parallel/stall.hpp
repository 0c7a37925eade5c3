#pragma once

#include <chrono>

#include "core/base/text.hpp"
#include "core/graph/transport.hpp"

namespace mbridge::parallel {

using Seconds = std::chrono::duration<double>;

inline std::string stall_message(Seconds limit, const std::string& peers, std::string_view purpose) {
  return "waited " + format_seconds(limit.count()) + " for " + peers + ", to exchange " + std::string(purpose) +
         ". It has stalled or died, or waits for a rank that has; dist.distributed_timeout_minutes sets the limit.";
}

}  // namespace mbridge::parallel
