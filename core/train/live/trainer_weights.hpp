#pragma once

#include "core/train/live/weight_stream.hpp"
#include "core/train/trainer.hpp"

// The current weights of a started trainer, under any layout. Every rank makes the same call between steps, and takes
// no step while it uses the result. The transport is the trainer's, and null if there is one rank.
namespace mbridge::live {

std::unique_ptr<WeightStream> stream_trainer(train::Trainer& trainer, graph::Transport* transport,
                                             const StreamOptions& options);

// The whole parameters under Megatron's names, like Model::parameters, with any adapter merged in. On one rank in host
// memory it is a view. Otherwise the first read of a parameter gathers it and forgets the last, so every rank must read
// the same parameters in the same order, each once, as ResidentWeights::load does where a rank holds the whole model.
std::shared_ptr<const Source> current_parameters(train::Trainer& trainer, graph::Transport* transport);

}  // namespace mbridge::live
