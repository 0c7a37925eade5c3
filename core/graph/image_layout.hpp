#pragma once

#include "core/graph/batch.hpp"
#include "core/registry/description.hpp"

namespace mbridge::graph {

// Where the patches of a batch lie in their images, and the images among its tokens.
struct ImageLayout {
  static constexpr int kAxes = 3;
  using Coordinates = std::array<int32_t, kAxes>;  // time, row and column

  struct Patch {
    Coordinates at;
    int32_t rows, columns;  // of its image
  };

  // Fails unless the placeholders are just those that the grids need.
  ImageLayout(const Batch& batch, const Description::Images& images);

  std::vector<Patch> patches;        // the squares that make a token follow each other
  std::vector<int32_t> offsets{0};   // of each image's patches, and their end
  std::vector<int32_t> merged_rows;  // by token: which of the images' tokens it is, or -1 for text

  // By token. Text advances all three. An image's tokens share a time, and the text after it goes on past its longer
  // side.
  std::vector<Coordinates> positions;
};

}  // namespace mbridge::graph
