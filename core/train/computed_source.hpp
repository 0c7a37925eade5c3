#pragma once

#include <memory>
#include <set>

#include "core/formats/source.hpp"

namespace mbridge::train {

// Tensors that each come from a function, or from another source under a new name.
class ComputedSource final : public Source {
 public:
  using Read = std::function<void(const Box& box, const Strided& out)>;

  void add(TensorInfo info, Read read);
  void add(std::string name, const std::shared_ptr<const Source>& from, size_t tensor);

  // A source that some `read` uses, whose reads are then confirmed too.
  void depend_on(const std::shared_ptr<const Source>& source) { inner_.insert(source); }

  // `fill` gives the fp32 elements of a run: consecutive ones of the tensor, in row-major order.
  void add_by_runs(const TensorInfo& info, std::function<void(int64_t first, int64_t count, float* out)> fill);

  void read(size_t tensor, const Box& box, const Strided& out) const override { reads_[tensor](box, out); }
  void confirm_reads() const override;
  std::string origin(size_t /*tensor*/) const override { return "the run"; }
  std::string identity() const override { return {}; }

 private:
  std::vector<Read> reads_;
  std::set<std::shared_ptr<const Source>> inner_;
};

}  // namespace mbridge::train
