#include "core/graph/shards.hpp"

#include <set>

#include "core/base/error.hpp"

namespace mbridge::graph {
namespace {

using Cut = Parameter::Cut;

struct Range {
  int64_t first, count;
};

Range share(int64_t count, int parts, int index, const Parameter& parameter, const char* what) {
  // A vocabulary needs no padding: its shards may differ in size.
  if (parameter.role == Role::table ? count < parts : count % parts != 0)
    fail("{} has {} {}, which {} ranks cannot share equally", parameter.name, count, what, parts);
  return {count * index / parts, count * (index + 1) / parts - count * index / parts};
}

// `pieces` gets the boxes that the shard has in common with the parameter.
Shard cut(const Parameter& parameter, size_t index, const Placement& placement, DType compute,
          std::deque<Piece>& pieces) {
  const Group& group = cutting_group(parameter, placement);
  const int axis = parameter.row_axis(), last = parameter.shape.rank() - 1;
  Box box = Box::whole(parameter.shape);
  const auto narrow = [&](int along, const Range& range) {
    box.offset[along] = range.first;
    box.size[along] = range.count;
  };
  if (parameter.has_experts)
    narrow(0, share(parameter.experts(), placement.expert_blocks(), placement.expert_block(), parameter, "experts"));
  if (parameter.cut == Cut::columns)
    narrow(last, share(box.size[last], group.size(), group.index, parameter, "columns"));

  Shard shard{box.size, parameter.dtype(compute)};
  std::vector<Range> kept;  // of each section
  int64_t section_start = 0;
  for (const int64_t rows : parameter.sections) {
    const Range range = parameter.cut == Cut::rows
                            ? share(rows, group.size(), group.index, parameter, "rows in a section")
                            : Range{0, rows};
    kept.push_back({section_start + range.first, range.count});
    shard.sections.push_back(range.count);
    section_start += rows;
  }
  shard.first_row = kept[0].first;

  Dims origin = Dims::filled(last + 1, 0);
  for (const RowRun& run : row_runs(parameter)) {
    const Range& range = kept[run.section];
    const int64_t begin = std::max(run.row, range.first), end = std::min(run.row + run.rows, range.first + range.count);
    if (begin >= end) continue;
    narrow(axis, {run.stored_row + begin - run.row, end - begin});
    pieces.push_back(
        {box.size, {View::trailing(index, box.offset, last + 1), View::trailing(index, origin, last + 1)}});
    origin[axis] += end - begin;
  }
  shard.shape[axis] = origin[axis];
  return shard;
}

}  // namespace

Tensor Shard::at(void* data) const {
  return Tensor::dense(data, dtype, element_count(shape) / shape.back(), 1, shape.back());
}

Shards::Shards(const Graph& graph, const Placement& placement, DType compute) {
  for (size_t i = 0; i < graph.parameters.size(); ++i) {
    const Parameter& parameter = graph.parameters[i];
    present.push_back(std::any_of(parameter.segments.begin(), parameter.segments.end(),
                                  [&](size_t segment) { return placement.stage_of(segment) == placement.stage; }));
    all.push_back(present[i] ? cut(parameter, i, placement, compute, mapping->pieces)
                             : Shard{parameter.shape, parameter.dtype(compute)});
    mapping->tensors[kWhole].push_back({parameter.name, parameter.shape, all[i].dtype});
    mapping->tensors[kShards].push_back({parameter.name, all[i].shape, all[i].dtype});
  }
}

const Group& cutting_group(const Parameter& parameter, const Placement& placement) {
  return parameter.of_experts ? placement.expert_tensor : placement.tensor;
}

// Each rank's gradient of a weight covers only its own tokens or heads, so all copies of a shard are summed alike.
Group copies_of(const Parameter& parameter, const Placement& p) {
  const bool whole = parameter.cut == Cut::none;
  Group here = parameter.has_experts ? (whole ? p.whole_expert_copies : p.cut_expert_copies)
               : whole               ? p.whole_copies
                                     : p.cut_copies;
  if (parameter.of_experts && !parameter.has_experts && !whole) {
    // An adapter that all experts share is cut as they are, and is on the ranks of all of them.
    here = {{}, p.whole_copies.index / p.expert_tensor.size()};
    for (int i = p.expert_tensor.index; i < p.whole_copies.size(); i += p.expert_tensor.size())
      here.ranks.push_back(p.whole_copies.ranks[i]);
  }
  std::set<int> stages;
  for (const size_t segment : parameter.segments) stages.insert(p.stage_of(segment));
  Group all{{}, 0};
  for (const int stage : stages) {
    if (stage == p.stage) all.index = all.size() + here.index;
    for (const int rank : here.ranks) all.ranks.push_back(rank + (stage - p.stage) * p.whole_copies.size());
  }
  return all;
}

}  // namespace mbridge::graph
