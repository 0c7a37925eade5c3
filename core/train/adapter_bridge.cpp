#include "core/train/adapter_bridge.hpp"

#include "core/bridge/adapters/assembled_source.hpp"
#include "core/bridge/adapters/jobs.hpp"
#include "core/bridge/adapters/projections.hpp"
#include "core/bridge/megatron_keys.hpp"
#include "core/bridge/megatron_names.hpp"

namespace mbridge::train {
namespace {

using Axes = Factor::Axes;
using graph::LowRank;
using graph::Parameter;

// The stored rows of an adapter's sections, each with its row in the left factor.
std::vector<Run> runs_of(const Parameter& matrix, size_t first_section, size_t count) {
  std::vector<Run> runs;
  int64_t next = 0;
  for (const graph::RowRun& run : row_runs(matrix)) {
    if (run.section < first_section || run.section >= first_section + count) continue;
    runs.push_back({run.stored_row, run.rows, next, next});
    next += run.rows;
  }
  return runs;
}

size_t number_of(const graph::Graph& graph, const std::string& name) {
  return std::find_if(graph.parameters.begin(), graph.parameters.end(),
                      [&](const Parameter& each) { return each.name == name; }) -
         graph.parameters.begin();
}

class Importer {
 public:
  Importer(graph::Graph& graph, const std::shared_ptr<const Adapter>& adapter)
      : values(std::make_shared<AssembledSource>(adapter, 1)), graph_(graph), adapter_(*adapter) {}

  void add_parameter(size_t stored) {
    const std::string& name = adapter_.base.description.parameters()[stored].name;
    if (adapter_.replaced[stored]) add_table(stored, name);
    if (adapter_.updates[stored].empty()) return;
    const size_t index = number_of(graph_, name);
    if (index == graph_.parameters.size() || graph_.parameters[index].role != graph::Role::matrix)
      refuse(name, "is an embedding or a head");
    const Parameter matrix = graph_.parameters[index];
    for (size_t first = 0, end = 0; first < matrix.sections.size(); first = end) {
      const std::vector<Factor> rights = right_factors(stored, matrix, first);
      for (end = first + 1; end < matrix.sections.size() && right_factors(stored, matrix, end) == rights;) ++end;
      if (!rights.empty()) add_pair(stored, index, {first, end - first});
    }
  }

  std::shared_ptr<AssembledSource> values;

 private:
  [[noreturn]] void refuse(const std::string& name, const char* why) const {
    fail("{} cannot be trained further, as {} {}. Merge it with merge-lora, and train a new adapter on the result.",
         adapter_.checkpoint.name, module_of(name), why);
  }

  void add_table(size_t stored, const std::string& name) {
    if (name != kEmbedding && name != kHead) refuse(name, "is trained in full");
    if (adapter_.base_is_tied && !stays_tied(adapter_, kDefaultThreads))
      refuse(name, "is trained in full, and apart from what it is tied to");
    const auto read = [from = adapter_.replacements, stored](const Box& box, const Strided& out) {
      from->read(stored, box, out);
    };
    values->add(adapter_.replacements->tensor(stored), read);
  }

  // Sections with the same of these belong to one pair.
  std::vector<Factor> right_factors(size_t stored, const Parameter& matrix, size_t section) const {
    const Run run = runs_of(matrix, section, 1).front();
    std::vector<Factor> factors;
    for (int64_t e = 0; e < matrix.experts(); ++e) {
      for (const Update& update : adapter_.updates_within(stored, e, run.row, 1)) factors.push_back(update.right);
    }
    return factors;
  }

  // An expert without factors, or with a lower rank, gets zeros. Their gradient is zero too, so they stay so.
  void add_pair(size_t stored, size_t index, LowRank pair) {
    const Parameter matrix = graph_.parameters[index];
    const std::vector<Run> runs = runs_of(matrix, pair.first_section, pair.section_count);
    std::vector<Stack> stacks;
    std::set<double> scales;
    for (int64_t e = 0; e < matrix.experts(); ++e) {
      Stack& stack = stacks.emplace_back(stack_updates(adapter_, stored, e, runs));
      int64_t rows = 0;
      for (Stack::Block& block : stack.blocks) {
        scales.insert(std::exchange(block.update.scale, 1));
        rows += block.update.rank == stack.rank ? block.update.rows : 0;
      }
      if ((stack.rank > 0 || adapter_.is_dora) && rows != runs.back().left_row + runs.back().rows)
        refuse(matrix.name, "has factors that cover only part of a projection");
      pair.rank = std::max(pair.rank, stack.rank);
    }
    if (scales.size() != 1) refuse(matrix.name, "has experts with different scales");
    pair.scale = *scales.begin();
    pair.shared = stacks.size() > 1 && stacks[0].rank > 0 && stacks[1].rank > 0 &&
                  stacks[0].blocks[0].update.right == stacks[1].blocks[0].update.right;
    graph_.add_adapter(index, pair, adapter_.is_dora);
    pair = graph_.parameters[index].adapters.back();

    const auto add = [&](size_t factor, Axes axes) {
      return Factor{values->add({graph_.parameters[factor].name, graph_.parameters[factor].shape, DType::f32}), axes};
    };
    AssembledSource::Places places{add(pair.left, Axes::rank_last), add(pair.right, Axes::rank_first)};
    if (pair.magnitude) places.magnitude = add(*pair.magnitude, Axes::vector);
    for (int32_t e = 0; e < (pair.shared ? 1 : matrix.experts()); ++e) {
      if (matrix.has_experts && !pair.shared) places.left.expert = places.right.expert = places.magnitude.expert = e;
      values->place(stacks[e], adapter_.matrix(stored), places);
    }
  }

  graph::Graph& graph_;
  const Adapter& adapter_;
};

}  // namespace

std::shared_ptr<const Source> add_stored_adapter(graph::Graph& graph, const std::shared_ptr<const Adapter>& adapter) {
  Importer importer(graph, adapter);
  for (size_t i = 0; i < adapter->updates.size(); ++i) importer.add_parameter(i);
  return importer.values;
}

std::shared_ptr<Adapter> adapter_of(const graph::Graph& graph, const Model& base, Checkpoint factors,
                                    const std::string& prefix) {
  std::shared_ptr<Adapter> adapter = empty_adapter(std::move(factors), base);
  const auto factor = [&](size_t index, Axes axes, int32_t expert) {
    const Parameter& parameter = graph.parameters[index];
    const auto tensor = static_cast<uint32_t>(adapter->checkpoint.stored->find(prefix + parameter.name).value());
    return Factor{.tensor = tensor, .axes = axes, .expert = parameter.has_experts ? expert : -1};
  };
  Mapping tables;
  for (const Parameter& matrix : graph.parameters) {
    if (matrix.trainable && !matrix.is_adapter()) {
      tables.pieces.push_back({matrix.shape,
                               {View::trailing(tables.tensors[kStored].size(), {0, 0}, 2),
                                View::trailing(adapter->parameter_named(matrix.name), {0, 0}, 2)}});
      tables.tensors[kStored].push_back({prefix + matrix.name, matrix.shape});
    }
    if (matrix.adapters.empty()) continue;
    std::vector<Update>& updates = adapter->updates[adapter->parameter_named(matrix.name)];
    for (const LowRank& pair : matrix.adapters) {
      adapter->is_dora = pair.magnitude.has_value();
      for (int32_t e = 0; e < matrix.experts(); ++e) {
        for (const Run& run : runs_of(matrix, pair.first_section, pair.section_count)) {
          updates.push_back(
              {e, static_cast<int32_t>(run.row), static_cast<int32_t>(run.rows), static_cast<int32_t>(pair.rank),
               pair.scale, factor(pair.left, Axes::rank_last, e).from(0, run.left_row),
               factor(pair.right, Axes::rank_first, e),
               pair.magnitude ? factor(*pair.magnitude, Axes::vector, e).from(0, run.left_row) : Factor()});
        }
      }
    }
    std::sort(updates.begin(), updates.end(),
              [](const Update& a, const Update& b) { return std::tie(a.expert, a.row) < std::tie(b.expert, b.row); });
  }
  add_replacements(*adapter, std::move(tables), /*keeps_tie=*/true);
  return adapter;
}

Json record_adapters(const graph::Graph& graph) {
  Json record = Json::array();
  for (const Parameter& matrix : graph.parameters) {
    for (const LowRank& pair : matrix.adapters) {
      record.push_back({{"parameter", matrix.name},
                        {"first_section", pair.first_section},
                        {"sections", pair.section_count},
                        {"rank", pair.rank},
                        {"scale", pair.scale},
                        {"shared", pair.shared},
                        {"dora", pair.magnitude.has_value()}});
    }
  }
  return record;
}

void add_recorded_adapters(graph::Graph& graph, const Json& record) {
  for (const Json& entry : record) {
    const size_t index = number_of(graph, entry.at("parameter"));
    const LowRank pair{entry.at("first_section"), entry.at("sections"), entry.at("rank"), entry.at("scale"),
                       entry.at("shared")};
    const size_t sections = index < graph.parameters.size() ? graph.parameters[index].sections.size() : 0;
    if (pair.first_section >= sections || pair.section_count > sections - pair.first_section || pair.rank < 1)
      fail("the run's adapter of {} does not fit this model", show(entry.at("parameter")));
    graph.add_adapter(index, pair, entry.at("dora"));
  }
}

}  // namespace mbridge::train
