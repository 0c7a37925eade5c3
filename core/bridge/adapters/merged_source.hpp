#pragma once

#include "core/bridge/adapters/adapter.hpp"

namespace mbridge {

// The parameters of a base with an adapter merged in. Sums are made in fp32, and rounded once, to the reader's dtype.
class MergedSource final : public Source {
 public:
  // `parameters` are the adapter's base's, or those of its tied original.
  MergedSource(std::shared_ptr<const Adapter> adapter, const std::vector<TensorInfo>& parameters);

  void read(size_t tensor, const Box& box, const Strided& out) const override;
  void confirm_reads() const override;
  std::string origin(size_t tensor) const override { return base_.origin(parameters_[tensor]); }
  std::string identity() const override { return base_.identity() + adapter_->identity; }

  // These take the adapter's parameter numbers, and leave out its low-rank updates.
  void read_unmerged(size_t parameter, const Box& box, const Strided& out) const;
  void unmerged_row_norms(size_t parameter, int64_t row, int64_t rows, float* out) const;

 private:
  // A part of one matrix in fp32, at data[row * stride + column], or with those two swapped if it is flipped.
  struct Tile {
    Box box;
    float* data;
    int64_t stride;
    bool flipped;

    Strided elements() const { return as_strided(data, flipped ? Dims{1, stride} : Dims{stride, 1}); }
  };
  using TileVisit = std::function<void(const Tile&)>;

  void read_matrix(size_t parameter, int64_t expert, const Box& box, const Strided& out) const;
  void read_unmerged(size_t parameter, int64_t expert, const Box& box, const Strided& out) const;
  void for_each_tile_of_sum(size_t parameter, const Update& update, const Box& box, const TileVisit& visit,
                            bool flipped = false) const;
  std::vector<double> norms(size_t parameter, const Update& update, const Box& box, bool of_columns) const;
  BlockCache::Block dora_gains(size_t parameter, const Update& update, const Box& box, bool of_columns) const;
  void read_dora(size_t parameter, const Update& update, const Box& box, const TileVisit& visit) const;

  std::shared_ptr<const Adapter> adapter_;
  const Source& base_;
  std::vector<bool> stored_transposed_;  // by parameter
  std::vector<size_t> parameters_;       // by tensor
  mutable BlockCache panels_{8 << 20};
  mutable BlockCache gains_{1 << 20};
};

}  // namespace mbridge
