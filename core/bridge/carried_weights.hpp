#pragma once

#include "core/bridge/model.hpp"

// Megatron builds no module for the weights that a plugin only carries, so a checkpoint that it saved lacks them.
namespace mbridge {

// The parameters that such a checkpoint holds. Nothing if the model carries no weights.
std::optional<Description> without_carried(const Description& description);

// All of the model's parameters: those of `own`, and the others from the files of its reference.
std::shared_ptr<const Source> with_carried_from_reference(const Model& model, std::shared_ptr<const Source> own);

}  // namespace mbridge
