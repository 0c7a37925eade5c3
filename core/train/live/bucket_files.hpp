#pragma once

#include "core/train/live/weight_stream.hpp"

namespace mbridge::live {

// The planned export of a model, with files that drain a new stream as they are written from start to end.
Output with_files_of_stream(const Output& planned, WeightStream& stream);

}  // namespace mbridge::live
