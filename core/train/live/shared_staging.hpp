#pragma once

#include "core/io/file.hpp"
#include "core/train/live/agreement.hpp"

namespace mbridge::live {

// A buffer on each rank, which the other ranks of its machine can read in place. It takes no memory until it is used.
class SharedStaging {
 public:
  SharedStaging(const Ranks& ranks, size_t bytes);  // every rank calls it

  size_t size() const { return size_; }
  std::byte* own() const { return mapped_[self_].get(); }
  std::byte* of(int rank) const { return mapped_[rank].get(); }  // only to be read
  bool can_read(int reader, int owner) const { return reach_[reader][owner] != 0; }

 private:
  using Mapped = std::shared_ptr<std::byte>;

  Mapped map(const Descriptor& file, int protection) const;

  size_t size_;
  int self_;
  std::vector<Mapped> mapped_;      // by owner
  std::vector<std::string> reach_;  // by reader and owner
};

}  // namespace mbridge::live
