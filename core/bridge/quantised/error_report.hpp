#pragma once

#include <map>
#include <mutex>

#include "core/base/json.hpp"
#include "core/bridge/quantised/measurement.hpp"

namespace mbridge::quantised {

// The error that encoding made, added up as tiles are written. It is no part of the output: a resumed job, or one
// rank of several, has seen only some of the weights.
class ErrorReport {
 public:
  explicit ErrorReport(const std::deque<Target>& targets) : targets_(targets) {}

  void add(size_t target, const SquareSums& sums, int64_t encoded, int64_t kept);
  Json to_json() const;

 private:
  struct Tally {
    SquareSums sums;
    int64_t encoded = 0;
    int64_t kept = 0;

    void add(const Tally& other);
    double relative_error() const;
  };

  const std::deque<Target>& targets_;
  mutable std::mutex mutex_;
  std::map<size_t, Tally> tallies_;
};

// The same report in words.
std::string describe_errors(const Json& report);

}  // namespace mbridge::quantised
