#pragma once

#include "core/bridge/saved_settings.hpp"

namespace mbridge {

// The model that Megatron-LM or ms-swift built from these arguments.
SavedSettings settings_from_arguments(const Json& arguments, std::string origin);

}  // namespace mbridge
