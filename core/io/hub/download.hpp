#pragma once

#include "core/io/hub/cache.hpp"
#include "core/io/hub/client.hpp"

namespace mbridge::hub {

using ProgressSink = std::function<void(uint64_t done, uint64_t total)>;

// Puts `files` into the commit's snapshot. A file appears there only when its size and hash are right.
void download(const Client& client, const Cache& cache, const std::string& commit, const RepoFiles& files,
              const ProgressSink& progress);

}  // namespace mbridge::hub
