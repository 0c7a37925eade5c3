#pragma once

#include "core/train/inference.hpp"

namespace mbridge::train {

struct LogitComparison {
  struct Figures {
    int64_t tokens = 0;
    double mean = 0, largest = 0;  // absolute differences
    int64_t same_best = 0;         // tokens with the same likeliest successor
  };
  Figures all, labelled;

  // The first part of the model after which the residual streams differ, and by how much of their norm.
  std::string diverges_at;
  double divergence = 0;

  bool passed() const { return all.largest <= 1e-4; }
};

// Two rows of 64 tokens that depend only on the vocabulary. As in a chat, the second half of each carries the loss.
graph::Batch fixed_batch(int64_t vocabulary);

// Runs both in fp32, one after the other, reading each weight as it is needed. Their vocabularies must be equal.
LogitComparison compare_logits(const Model& first, const Model& second, const graph::Batch& batch, Backend& backend);

}  // namespace mbridge::train
