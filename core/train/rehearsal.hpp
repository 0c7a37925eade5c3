#pragma once

#include "core/train/trainer.hpp"

// Plans of a run for any number of ranks, made without them.
namespace mbridge::train {

// Plans every rank, and fails unless their collectives match in order and size. Returns what each stage holds and
// sends.
Json rehearse(const Job& job, const parallel::Layout& layout, const SampleBounds& bounds, Backend* backend);

struct Candidate {
  parallel::Layout layout;
  std::string recompute;
  size_t bytes = 0;  // on the fullest rank
  double cost = 0;   // a rough time of a step, to rank them by

  std::string overrides(const Job& job) const;  // that turn its recipe into this
};

// The layouts that work on so many ranks within that memory, those that should be fastest first.
std::vector<Candidate> fitting_layouts(const Job& job, int ranks, const SampleBounds& bounds, size_t memory,
                                       size_t most);

// Fails, with the nearest layouts that work, if this one cannot be.
void require_possible(const Job& job, const parallel::Layout& layout, const SampleBounds& bounds);

}  // namespace mbridge::train
