#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace mbridge::graph {

// The most that any micro-batch of a run holds. Memory is planned for these.
struct Bounds {
  int64_t tokens = 1;
  int64_t documents = 1;
  int64_t samples = 1;
  int64_t longest = 1;   // document
  int64_t cached = 0;    // positions of each document, if keys and states are kept from one batch to the next
  int64_t multiple = 1;  // the tokens of a batch are padded to one

  // All 0 for text.
  int64_t patches = 0;
  int64_t images = 0;
  int64_t largest_image = 0;  // in patches

  int64_t padded(int64_t count) const { return (std::max<int64_t>(count, 1) + multiple - 1) / multiple * multiple; }
};

// Packed tokens on the host.
struct Batch {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;   // the token that follows each, or a negative number; empty without a loss
  std::vector<int32_t> lengths;  // of the documents
  std::vector<int32_t> samples;  // their lengths: each is one or more documents
  std::vector<int32_t> earlier;  // how many tokens of each document are in the cache

  // As an image processor gives them. The ids hold a placeholder for each of an image's tokens.
  std::vector<int32_t> grids;  // frames, rows and columns of patches, for each image in order
  std::vector<float> patches;  // a row for each

  std::vector<float> targets;  // a classifier's, row by row. Its labels then only mark the tokens that are scored.

  static Batch largest(const Bounds& bounds);

  // For each token, the value of the one that lies `ahead` of it in its document.
  std::vector<int32_t> shifted(const std::vector<int32_t>& values, int64_t ahead, int32_t otherwise) const;
  int64_t labelled(int64_t depth) const;  // for a multi-token prediction block, or 0 for the model itself
};

}  // namespace mbridge::graph
