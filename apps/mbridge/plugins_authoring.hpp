#pragma once

#include <memory>

#include "apps/mbridge/command.hpp"

namespace mbridge::app {

struct PluginsFlags {
  bool json = false;
  std::vector<std::string> paths;
  bool is_done = false;  // a subcommand has run, so there is nothing to list
};

// `plugins new` and `plugins check`.
void add_authoring(Command& plugins, const std::shared_ptr<PluginsFlags>& shared);

}  // namespace mbridge::app
