#pragma once

#include "core/bridge/comparison.hpp"
#include "core/bridge/model.hpp"
#include "core/bridge/settings.hpp"

namespace mbridge {

struct Verification {
  Comparison tensors;
  std::vector<SettingDifference> settings;

  bool passed() const { return tensors.differences.empty() && settings.empty(); }
};

// Compares two checkpoints of any formats. If either is a Hugging Face model, tensors go by its names.
Verification verify(const Checkpoint& first, const Checkpoint& second, const ModelOptions& model_options,
                    const CompareOptions& options, const Registry& registry);

}  // namespace mbridge
