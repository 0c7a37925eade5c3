#pragma once

#include "core/graph/device/tensor.hpp"
#include "core/graph/graph.hpp"
#include "core/graph/placement.hpp"

namespace mbridge::graph {

// The part of a parameter that one rank computes with.
struct Shard {
  Dims shape;  // with the parameter's axes
  DType dtype;
  std::vector<int64_t> sections;
  int64_t first_row = 0;  // of a parameter that has one section

  // As ops take it: a vector, or a matrix with each expert's rows after the last one's.
  Tensor at(void* data) const;
};

// The sides of the mapping between the two.
constexpr int kWhole = 0;
constexpr int kShards = 1;

struct Shards {
  // Fails on a parameter that cannot be cut for these ranks.
  Shards(const Graph& graph, const Placement& placement, DType compute);

  const Shard& operator[](size_t parameter) const { return all[parameter]; }

  std::vector<Shard> all;
  std::vector<bool> present;                                       // on this rank's stage
  std::shared_ptr<Mapping> mapping = std::make_shared<Mapping>();  // both sides have the parameters' names and numbers
};

// The ranks that share out a parameter's rows or columns, and those that hold the same shard of it.
const Group& cutting_group(const Parameter& parameter, const Placement& placement);
Group copies_of(const Parameter& parameter, const Placement& placement);

}  // namespace mbridge::graph
