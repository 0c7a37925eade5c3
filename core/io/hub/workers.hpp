#pragma once

#include <functional>
#include <stop_token>

#include "core/io/hub/listing.hpp"

namespace mbridge::hub {

// Runs `job` on several files at once. The first failure asks the others to stop, and is then thrown.
void for_each_file(const RepoFiles& files, const std::function<void(const RepoFile&, const std::stop_token&)>& job);

}  // namespace mbridge::hub
