#pragma once

#include "core/train/live/weight_stream.hpp"

namespace mbridge::live {

// Writes an export from this process alone.
void place(Output output, OutputOptions options, const Placing& placing);

}  // namespace mbridge::live
