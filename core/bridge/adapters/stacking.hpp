#pragma once

#include "core/bridge/adapters/adapter.hpp"

// Several low-rank updates are exactly one of their summed rank: the right factors stacked, and the left ones on a
// block diagonal. That joins separate q, k and v adapters, and is how every written pair of factors is made.
namespace mbridge {

// Consecutive rows of a parameter, and where a pair of factors keeps them.
struct Run {
  int64_t row;
  int64_t rows;
  int64_t left_row;
  int64_t magnitude_row;
  int64_t step = 1;
};

struct Stack {
  struct Block {
    Update update;  // cut to one run
    int32_t first_rank;
    int32_t left_row;
    int32_t magnitude_row;
    int32_t step;
    bool leads;  // the first block with its right factor
  };

  std::vector<Block> blocks;
  int64_t rank = 0;
};

// Equal right factors are kept once. `trims` leaves out the ranks whose left factor is zero, which undoes a stacking.
Stack stack_updates(const Adapter& adapter, size_t parameter, int64_t expert, std::span<const Run> runs,
                    bool trims = false);

// The scale of most updates. Both formats are written with one scale, and any other is folded into its left factor.
double usual_scale(const Adapter& adapter);

inline float gain_of(const Update& update, double scale) { return static_cast<float>(update.scale / scale); }

// The dtype of the factors, or float32 if they differ in it or some must be scaled.
DType factor_dtype(const Adapter& adapter, double scale);

}  // namespace mbridge
