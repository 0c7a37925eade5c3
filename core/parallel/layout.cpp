#include "core/parallel/layout.hpp"

#include <numeric>

#include "core/base/error.hpp"

namespace mbridge::parallel {
namespace {

// The `count` ranks, `stride` apart, that `rank` is among.
graph::Group along(int rank, int stride, int count) {
  graph::Group group{std::vector<int>(count), rank / stride % count};
  for (int i = 0; i < count; ++i) group.ranks[i] = rank + (i - group.index) * stride;
  return group;
}

// As evenly as can be. The first and the last also have the embedding and the head, so they get the spare ones last.
std::vector<int> share_out(int items, int takers) {
  std::vector<int> shares(takers, items / takers);
  for (int i = 0; i < items % takers; ++i) ++shares[(i + 1) % (takers - 1)];
  return shares;
}

std::vector<int> layers_by_stage(const Layout& layout, int layers) {
  if (layout.pipeline == 1) return {layers};
  const auto& first = layout.first_stage_layers;
  const auto& last = layout.last_stage_layers;
  const int others = layout.pipeline - (first ? 1 : 0) - (last ? 1 : 0),
            left = layers - first.value_or(0) - last.value_or(0);
  if (left < 0 || (others == 0 && left > 0))
    fail("the layers given to the first and the last stage leave {} of {} for the other {} stages", left, layers,
         others);
  std::vector<int> shares = others > 0 ? share_out(left, others) : std::vector<int>();
  if (first) shares.insert(shares.begin(), *first);
  if (last) shares.push_back(*last);
  return shares;
}

}  // namespace

std::string Layout::describe() const {
  std::string text;
  const auto add = [&](const char* name, int size, bool shown) {
    if (shown) text += fmt::format("{}={} ", name, size);
  };
  add("TP", tensor, tensor > 1);
  add("CP", context, context > 1);
  add("PP", pipeline, pipeline > 1);
  add("VPP", virtual_stages, virtual_stages > 1);
  add("EP", expert, expert > 1);
  add("ETP", expert_tensor, expert_tensor != tensor);
  return text + (ranks % (int64_t{tensor} * context * pipeline) == 0 ? fmt::format("DP={}", data())
                                                                     : fmt::format("on {} ranks", ranks));
}

std::vector<size_t> Layout::boundaries(const graph::Graph& graph) const {
  if (pipeline == 1 && (virtual_stages > 1 || first_stage_layers || last_stage_layers))
    fail("virtual stages, and sizes of the first and the last stage, need more than one pipeline stage");
  std::vector<size_t> layers;
  for (size_t i = 0; i < graph.main_segments(); ++i) {
    if (graph.segments[i].is_layer) layers.push_back(i);
  }
  const auto count = static_cast<int>(layers.size());
  if (int64_t{pipeline} * virtual_stages > count + 2)
    fail("{} layers cannot fill {} x {} stages", count, pipeline, virtual_stages);
  layers.push_back(layers.empty() ? 0 : layers.back() + 1);
  const std::vector<int> by_stage = layers_by_stage(*this, count);
  std::vector<size_t> result{0};
  int done = 0;
  for (int chunk = 0; chunk < chunks(); ++chunk) {
    // The first stage's first chunk is the short one, and so is the last stage's last.
    const int stage = chunk % pipeline, round = stage == 0 ? virtual_stages - 1 - chunk / pipeline : chunk / pipeline;
    const int own = by_stage[stage] / virtual_stages + (round < by_stage[stage] % virtual_stages ? 1 : 0);
    if (own == 0 && chunk > 0 && chunk < chunks() - 1)
      fail("of {} layers, pipeline stage {} would have {}, for {} virtual stages", count, stage, by_stage[stage],
           virtual_stages);
    result.push_back(layers[done += own]);
  }
  result.back() = graph.segments.size();
  return result;
}

graph::Placement Layout::place(const graph::Graph& graph, int rank) const {
  if (ranks % (int64_t{tensor} * context * pipeline) != 0)
    fail("TP={} x CP={} x PP={} does not divide the {} ranks", tensor, context, pipeline, ranks);
  if (ranks % (int64_t{expert_tensor} * expert * pipeline) != 0)
    fail("ETP={} x EP={} x PP={} does not divide the {} ranks", expert_tensor, expert, pipeline, ranks);
  const int stage = rank / stage_ranks(), mesh = expert_tensor * expert;
  const auto within_stage = [&](int stride, int count) {
    graph::Group group = along(rank % stage_ranks(), stride, count);
    for (int& each : group.ranks) each += stage * stage_ranks();
    return group;
  };
  graph::Placement placement{.world = along(rank, 1, ranks),
                             .tensor = within_stage(1, tensor),
                             .context = within_stage(tensor, context),
                             .tokens = within_stage(1, tensor * context),
                             .expert_tensor = within_stage(1, expert_tensor),
                             .experts = within_stage(1, mesh),
                             .cut_copies = within_stage(tensor, stage_ranks() / tensor),
                             .whole_copies = within_stage(1, stage_ranks()),
                             .cut_expert_copies = within_stage(mesh, stage_ranks() / mesh),
                             .whole_expert_copies = {{}, 0},
                             .stage = stage,
                             .sharding = sharding};
  graph::Group& copies = placement.whole_expert_copies;
  for (const int copy : placement.cut_expert_copies.ranks) {
    for (int i = 0; i < expert_tensor; ++i) copies.ranks.push_back(copy - placement.expert_tensor.index + i);
  }
  copies.index = placement.cut_expert_copies.index * expert_tensor + placement.expert_tensor.index;

  const std::vector<size_t> cuts = boundaries(graph);
  for (int chunk = 0; chunk < chunks(); ++chunk) placement.segment_stages.resize(cuts[chunk + 1], chunk % pipeline);
  return placement;
}

}  // namespace mbridge::parallel
