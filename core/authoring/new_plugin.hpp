#pragma once

#include "core/io/file.hpp"

namespace mbridge::authoring {

// Writes a project whose plugin and model_type are both `name`. The folder must be new or empty.
// Returns the commands that build and test it.
std::string start_plugin(const std::string& name, const Path& folder);

}  // namespace mbridge::authoring
