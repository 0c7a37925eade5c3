#pragma once

#include "core/base/mapping.hpp"

namespace mbridge {

// Finds the boxes on the other side of a mapping that hold the same elements. Its views must have no steps, and it must
// outlive this.
class BoxImages {
 public:
  struct Image {
    size_t tensor;
    Box box;
    Box original;  // the part of the given box that it holds
    const Piece* piece;
    int side;

    // Strides along the original's axes, for those of the image.
    Dims strides(const Dims& of_original) const {
      Dims result = Dims::filled(box.size.rank(), 0);
      for (int k = 0; k < piece->size.rank(); ++k)
        result[piece->views[1 - side].axis[k]] = of_original[piece->views[side].axis[k]];
      return result;
    }
  };

  BoxImages(const Mapping& mapping, int side) : pieces_(mapping.tensors[side].size()), side_(side) {
    for (const Piece& piece : mapping.pieces)
      pieces_[piece.views[side].tensor].emplace_back(piece.views[side].bounds(piece.size), &piece);
  }

  void of(size_t tensor, const Box& box, const std::function<void(const Image&)>& visit) const {
    for (const auto& [bounds, piece] : pieces_[tensor]) {
      if (!overlaps(bounds, box)) continue;
      const View &here = piece->views[side_], &there = piece->views[1 - side_];
      Image image{there.tensor, there.bounds(piece->size), intersection(bounds, box), piece, side_};
      for (int k = 0; k < piece->size.rank(); ++k) {
        image.box.offset[there.axis[k]] += image.original.offset[here.axis[k]] - here.origin[here.axis[k]];
        image.box.size[there.axis[k]] = image.original.size[here.axis[k]];
      }
      visit(image);
    }
  }

  // How far the pieces of a tensor reach along its first axis.
  int64_t rows_covered(size_t tensor) const {
    int64_t rows = 0;
    for (const auto& [bounds, piece] : pieces_[tensor]) rows = std::max(rows, bounds.offset[0] + bounds.size[0]);
    return rows;
  }

 private:
  std::vector<std::vector<std::pair<Box, const Piece*>>> pieces_;
  int side_;
};

}  // namespace mbridge
