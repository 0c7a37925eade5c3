#pragma once

#include "core/formats/source.hpp"
#include "core/graph/low_precision.hpp"
#include "core/train/recipe.hpp"

// What Megatron-Bridge's names for FP8 and FP4 recipes mean, and their state in checkpoints.
namespace mbridge::train {

// Null for fp32 and BF16.
std::unique_ptr<graph::LowPrecision> low_precision_of(const Recipe& recipe, const graph::Graph& graph,
                                                      const graph::Placement& placement, graph::Executor& executor);

TensorInfo scales_tensor(const std::string& matrix);

// A run that was saved under another recipe starts its scales afresh.
void load_scales(const Source& saved, graph::LowPrecision& low_precision);

}  // namespace mbridge::train
