#pragma once

#include <string>
#include <vector>

#include "core/io/hub/cache.hpp"

namespace mbridge::hub {

// How a cached snapshot compares with what a conversion needs, judged without the network.
struct Inventory {
  std::vector<std::string> missing;         // of the weights and the essential side files
  std::vector<std::string> missing_extras;  // licences and the like
  bool listed = false;                      // false: the cache does not know which side files the commit has

  bool usable() const { return missing.empty(); }
  bool whole() const { return listed && missing.empty() && missing_extras.empty(); }
};

Inventory take_inventory(const Cache& cache, const std::string& commit, bool weights);

}  // namespace mbridge::hub
