#pragma once

#include "core/authoring/check.hpp"
#include "core/bridge/model.hpp"

namespace mbridge::authoring {

// Loads a library ahead of all others. Fails unless all of it is taken.
class LoadedPlugin {
 public:
  explicit LoadedPlugin(const Path& library);
  LoadedPlugin(const LoadedPlugin&) = delete;

  const Registry registry;
  const Registry::Plugin& plugin() const { return registry.plugins().front(); }
};

// The model that a plugin is checked on. Making one checks the mapping, and any files against it.
struct Subject : LoadedPlugin {
  explicit Subject(const CheckRequest& request);

  bool has_weights() const { return model.parameters != nullptr; }
  int64_t elements() const;

  // A skipped check, if there is a reason for one.
  std::optional<Finding> why_not_drawn() const;
  std::optional<Finding> why_not_run() const;

  Model model;
};

// From -1 to 1, and the same for the same arguments.
float noise(uint64_t seed, int64_t element);

}  // namespace mbridge::authoring
