#pragma once

#include "core/train/inference.hpp"
#include "core/train/trainer.hpp"

namespace mbridge::train::rl {

// Whether each rank has all of the trained model's weights, so that other passes can use them where they lie.
bool holds_whole_model(const Trainer& trainer);

// A job's reference or teacher, up to its head. The rank runs all of it: from memory if there is room, and otherwise
// from its files.
class FrozenModel {
 public:
  // `neighbours` share the device's memory.
  FrozenModel(Trainer& trainer, int neighbours);

  // What the head would be given, for every token.
  std::vector<std::byte> hidden(const graph::Batch& batch);

 private:
  Predictor predictor_;
};

// Fails if the two have tokenizers, and an id means another token in the frozen model's.
void require_same_tokens(const Job& job, const Path& tokenizer);

}  // namespace mbridge::train::rl
