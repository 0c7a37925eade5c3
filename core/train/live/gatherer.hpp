#pragma once

#include "core/formats/source.hpp"
#include "core/train/live/holdings.hpp"

namespace mbridge::live {

// The whole tensors of some holdings. What lies in this rank's host memory is read in place. The rest can be read from
// one gather() that names its unit to the next.
class Gatherer final : public Source {
 public:
  explicit Gatherer(std::shared_ptr<const Holdings> holdings);

  const Holdings& holdings() const { return *holdings_; }
  const Ranks& ranks() const { return holdings_->ranks(); }
  bool is_view() const { return ranks().world.size() == 1 && !holdings_->is_on_device(); }

  // Every rank makes the same call. The ranks first agree on the subject, and on whether to go on.
  void gather(std::span<const uint32_t> units, bool to_every_rank, const std::string& subject, int threads);
  void gather_tensor(size_t tensor, int threads);

  // Takes the memory for a gather() of that many bytes.
  void reserve(uint64_t bytes);
  void release() { staging_.reset(), capacity_ = 0; }

  void read(size_t tensor, const Box& box, const Strided& out) const override;
  void confirm_reads() const override {}
  std::string origin(size_t /*tensor*/) const override { return "the live model"; }
  std::string identity() const override { return {}; }

 private:
  // The parts that the same ranks hold travel as one message.
  struct Parcel {
    std::vector<std::pair<uint32_t, DType>> parts;
    uint64_t bytes = 0;
  };

  graph::Collective pack(std::span<const uint32_t> units, bool to_every_rank, int threads);

  std::shared_ptr<const Holdings> holdings_;
  std::unique_ptr<Stream> stream_;
  Buffer staging_{nullptr, nullptr};
  uint64_t capacity_ = 0;
  std::unordered_map<uint32_t, std::byte*> staged_;  // by part
};

// The cores that the process may use, unless `wanted` is above 0.
int copying_threads(int wanted);

}  // namespace mbridge::live
