#pragma once

#include <string>
#include <vector>

#include "core/formats/source.hpp"

namespace mbridge {

struct TensorDifference {
  std::string name;
  std::string problem;  // set if the values could not be compared
  int64_t differing = 0;
  int64_t elements = 0;
  double largest = 0;
  double mean = 0;  // over all elements

  std::string describe() const;
};

struct Comparison {
  size_t tensors = 0;
  uint64_t bytes = 0;
  std::vector<TensorDifference> differences;
};

struct CompareOptions {
  int threads = 1;
  bool show_progress = false;
  bool in_second_dtype = false;  // round the first as a cast would have; otherwise compare exact values
};

// Streams pairs of tensors of equal shape, and compares their bits.
Comparison compare_pairs(const Source& first, const Source& second, const std::vector<std::pair<size_t, size_t>>& pairs,
                         const CompareOptions& options);

// Pairs tensors by name, and also lists those that only one has or whose shapes differ.
Comparison compare_sources(const Source& first, const Source& second, const CompareOptions& options);

// Whether a narrower dtype holds every value of a tensor exactly.
bool fits_exactly(const Source& source, size_t tensor, DType dtype);

}  // namespace mbridge
