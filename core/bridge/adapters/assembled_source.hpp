#pragma once

#include "core/bridge/adapters/stacking.hpp"

namespace mbridge {

// The tensors of an adapter that is being written: parts of stored factors in their new places, and zeros between.
class AssembledSource final : public Source {
 public:
  // Where the factors of a stack go. Their `tensor` numbers are this source's.
  struct Places {
    Factor left;
    Factor right;
    Factor magnitude;
  };
  using Read = std::function<void(const Box& box, const Strided& out)>;

  // `scale` is the one that the written adapter states.
  AssembledSource(std::shared_ptr<const Adapter> adapter, double scale) : adapter_(std::move(adapter)), scale_(scale) {}

  // A tensor starts as zeros, or as what `background` gives.
  uint32_t add(TensorInfo info, Read background = nullptr);
  void place(const Stack& stack, const Matrix& matrix, const Places& places);

  void read(size_t tensor, const Box& box, const Strided& out) const override;
  void confirm_reads() const override;
  std::string origin(size_t /*tensor*/) const override { return adapter_->checkpoint.folder.string(); }
  std::string identity() const override;

 private:
  struct Patch {
    Factor from;
    Factor to;
    int32_t rank;
    int32_t count;
    float gain;
  };
  void apply(const Patch& patch, const Box& box, float* out) const;

  std::shared_ptr<const Adapter> adapter_;
  double scale_;
  std::deque<std::vector<Patch>> patches_;  // by tensor
  std::map<size_t, Read> backgrounds_;
};

}  // namespace mbridge
