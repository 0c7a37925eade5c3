#pragma once

#include "core/train/live/gatherer.hpp"
#include "core/train/live/weight_stream.hpp"

namespace mbridge::live {

// What a stream will do, worked out from shapes alone.
struct StreamPlan {
  // Boxes of the tensors of one bucket, and what must be gathered for them.
  struct Round {
    std::vector<std::pair<size_t, Box>> boxes;
    std::vector<Need> needs;
  };

  StreamPlan(StreamParts parts, const StreamOptions& options);
  StreamPlan(const StreamPlan&) = delete;

  const Source& source() const { return *output.source; }

  StreamParts parts;
  ConversionOptions conversion;
  Output output;
  std::vector<SideFile> side_files;  // without the index of shards, which depends on how they are cut
  std::vector<BucketPlan> buckets;
  std::vector<std::vector<Round>> rounds;  // by bucket
  uint64_t usual_bytes = 0;                // of the largest bucket that is within the bound
  bool gathers = false;                    // the source can be read only round by round
  std::string fingerprint;                 // the same on all ranks

 private:
  void plan_model(const StreamOptions& options);
  void plan_buckets(const StreamOptions& options, uint64_t capacity);
  void plan_rounds(uint64_t capacity);
};

}  // namespace mbridge::live
