#pragma once

#include <string>
#include <vector>

#include "core/bridge/model.hpp"

namespace mbridge {

// The arguments with which Megatron-LM 0.19 builds this model and, given a checkpoint's path, starts from its weights.
// A setting that no argument can carry is reported as a warning.
std::vector<std::string> training_arguments(const Model& model, std::optional<DType> cast_to, const Path& checkpoint);

// Words as a POSIX shell must be given them, one option to a line.
std::string shell_words(const std::vector<std::string>& words);

}  // namespace mbridge
