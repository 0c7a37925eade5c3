#pragma once

#include <memory>

#include "core/base/box_index.hpp"
#include "core/formats/source.hpp"

namespace mbridge {

// The tensors of one side of a mapping, read from a source that holds the other side's.
// It moves no data itself: a read becomes strided reads of the inner source.
class MappedSource final : public Source {
 public:
  // Each tensor starts with the narrowest dtype that holds all of its pieces exactly.
  MappedSource(std::shared_ptr<const Source> inner, std::shared_ptr<const Mapping> mapping, int to);

  // For a tensor that has no pieces of its own.
  void make_copy(size_t tensor, size_t original);
  using Source::set_dtype;

  void read(size_t tensor, const Box& box, const Strided& out) const override;
  void confirm_reads() const override { inner_->confirm_reads(); }
  std::string origin(size_t tensor) const override;
  std::string identity() const override { return inner_->identity(); }

 private:
  void read_piece(const Piece& piece, const Box& box, const Strided& out) const;

  std::shared_ptr<const Source> inner_;
  std::shared_ptr<const Mapping> mapping_;
  int to_;
  std::vector<uint32_t> inner_tensors_;  // by the mapping's numbers
  std::vector<BoxIndex> pieces_;         // by tensor
};

}  // namespace mbridge
