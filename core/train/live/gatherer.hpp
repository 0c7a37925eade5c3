#pragma once

#include <map>

#include "core/formats/source.hpp"
#include "core/train/live/holdings.hpp"
#include "core/train/live/shared_staging.hpp"

namespace mbridge::live {

// Of a unit of the holdings, what lies in [begin, end) along its tensor's first axis.
struct Need {
  uint32_t unit;
  int64_t begin = 0, end = kMaxElements;
};

// The whole tensors of some holdings. What lies in this rank's host memory is read in place. The rest can be read from
// one gather() that needs it to the next.
class Gatherer final : public Source {
 public:
  explicit Gatherer(std::shared_ptr<const Holdings> holdings);

  const Holdings& holdings() const { return *holdings_; }
  const Ranks& ranks() const { return holdings_->ranks(); }
  bool is_view() const { return ranks().world.size() == 1 && !holdings_->is_on_device(); }

  // Every rank makes the same call, which names a unit at most once. It fails on all, with Disagreement, if their
  // subjects differ or one has a problem.
  void gather(std::span<const Need> needs, bool to_every_rank, const std::string& subject, int threads);
  void gather_tensors(size_t first, size_t last, int threads);  // to every rank
  void release() { staging_.reset(); }

  void read(size_t tensor, const Box& box, const Strided& out) const override;
  void confirm_reads() const override {}
  std::string origin(size_t /*tensor*/) const override { return "the live model"; }
  std::string identity() const override { return {}; }

 private:
  // A box of a part, densely.
  struct Staged {
    uint32_t part;
    Box box;
    Strided memory;
  };

  // What the same ranks hold travels together.
  struct Parcel {
    std::vector<Staged> boxes;
    uint64_t bytes = 0;
  };
  using Parcels = std::map<uint32_t, Parcel>;  // by holders

  Parcels parcels_of(std::span<const Need> needs) const;
  int sender_to(int reader, const std::vector<int>& holders) const;
  graph::Collective pack(Parcels& parcels, int readers, int threads);

  std::shared_ptr<const Holdings> holdings_;
  std::unique_ptr<Stream> stream_;
  // Its halves take turns, as a slower rank may still be reading the last.
  std::optional<SharedStaging> staging_;
  size_t turn_ = 0;
  std::unordered_map<uint32_t, Staged> staged_;  // by part
};

// The cores that the process may use, unless `wanted` is above 0.
int copying_threads(int wanted);

}  // namespace mbridge::live
