#pragma once

#include "core/authoring/check.hpp"

namespace mbridge::authoring {

// Runs a check in a child process, so that an exception, a crash or an exit in a plugin is only a failed check.
Finding isolated(const std::function<Finding()>& check);

// Inside such a check: ends it at once, from any thread.
[[noreturn]] void conclude(const Finding& finding);

}  // namespace mbridge::authoring
