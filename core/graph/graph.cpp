#include "core/graph/graph.hpp"

#include <cmath>
#include <numeric>

#include "core/base/error.hpp"
#include "core/graph/op_kinds.hpp"

namespace mbridge::graph {
namespace {

using Cut = Parameter::Cut;

Parameter described_parameter(const TensorInfo& tensor, const ParameterTraits& traits) {
  Parameter parameter{.name = tensor.name, .shape = tensor.shape, .has_experts = traits.has(MB_EXPERTS)};
  parameter.of_experts = parameter.has_experts;
  if (traits.parallel_axis >= 0) parameter.cut = traits.parallel_axis == traits.row_axis() ? Cut::rows : Cut::columns;
  for (const ParameterTraits::Section& section : traits.sections) parameter.sections.push_back(section.rows);
  return parameter;
}

void interleave(Parameter& parameter, const Node& node) {
  const auto rows = node.options.find("rows");
  if (rows == node.options.end() || rows->second.empty()) return;
  parameter.groups = node.count("groups");
  parameter.sections.clear();
  for (const double each : rows->second) {
    if (!(each >= 1 && each <= INT32_MAX)) fail("a section has {} rows", each);
    parameter.sections.push_back(static_cast<int64_t>(each) * parameter.groups);
  }
  if (std::accumulate(parameter.sections.begin(), parameter.sections.end(), int64_t{0}) != parameter.rows())
    fail("its groups do not add up to the {} rows of {}", parameter.rows(), parameter.name);
}

// The inputs and parameters that this very node takes.
OpKind signature_of(const Node& node) {
  OpKind kind = *node.kind;
  if (node.name == "rms_norm" && node.flag("offset")) kind.roles = {Role::offset};
  if (!node.plugin_op) return kind;
  constexpr std::array kRoleByStart{Role::offset, Role::skip, Role::sinks, Role::a_log, Role::dt_bias};
  for (const int32_t start : node.plugin_op->parameter_starts) kind.roles.push_back(kRoleByStart.at(start));
  kind.least_inputs = kind.most_inputs = node.plugin_op->inputs;
  kind.least_parameters = kind.roles.size();
  return kind;
}

Rows rows_of(const Graph& graph, const Node& node) {
  const auto input = [&](size_t i) { return graph.nodes[node.inputs[i]].rows; };
  if (node.name == "add_images") {
    if (input(0) != Rows::tokens || input(1) != Rows::patches) fail("it takes tokens, and then merged patches");
    return Rows::tokens;
  }
  const Rows rows = node.name == "patches" ? Rows::patches : node.inputs.empty() ? Rows::tokens : input(0);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (input(i) != rows) fail("its inputs are both tokens and patches");
  }
  if (node.kind->only.value_or(rows) != rows) fail("it cannot take {}", rows == Rows::tokens ? "tokens" : "patches");
  return rows;
}

void connect(Graph& graph, Node& node) {
  node.kind = node.plugin_op ? &plugin_op_kind() : find_op_kind(node.name);
  if (node.kind == nullptr) fail("this mbridge has no such op");
  const OpKind kind = signature_of(node);
  if (node.inputs.size() < kind.least_inputs || node.inputs.size() > kind.most_inputs)
    fail("it cannot take {} inputs", node.inputs.size());
  if (node.parameters.size() < kind.least_parameters || node.parameters.size() > kind.roles.size())
    fail("it cannot take {} parameters", node.parameters.size());
  for (const int32_t input : node.inputs) {
    if (static_cast<size_t>(input) >= node.index || !graph.nodes[input].kind->has_result)
      fail("an input is not the result of an earlier op");
    graph.nodes[input].last_use = node.index;
  }
  node.rows = rows_of(graph, node);
  for (size_t i = 0; i < node.parameters.size(); ++i) {
    if (static_cast<size_t>(node.parameters[i]) >= graph.parameters.size()) fail("a parameter was not declared");
    Parameter& parameter = graph.parameters[node.parameters[i]];
    parameter.role = kind.roles[i];
    interleave(parameter, node);
    if (!parameter.segments.empty() && parameter.segments.back() == node.segment) continue;
    parameter.segments.push_back(node.segment);
    graph.segments.back().parameters.push_back(node.parameters[i]);
  }
  // What joins the residual stream must be whole, so a matrix that makes it without a sum over ranks is not cut.
  for (const int32_t input : node.name == "add" ? node.inputs : std::vector<int32_t>()) {
    if (graph.nodes[input].name != "linear") continue;
    for (const int32_t each : graph.nodes[input].parameters) {
      if (graph.parameters[each].cut == Cut::rows) graph.parameters[each].cut = Cut::none;
    }
  }
}

}  // namespace

bool Parameter::decays() const {
  return role == Role::table || role == Role::matrix || role == Role::left || role == Role::right ||
         (role == Role::taps && columns() > 1);
}

DType Parameter::dtype(DType compute) const {
  const bool exact = role == Role::sinks || role == Role::steering || role == Role::a_log || role == Role::dt_bias ||
                     role == Role::skip || role == Role::offset || role == Role::magnitude;
  return exact ? DType::f32 : compute;
}

std::vector<RowRun> row_runs(const Parameter& parameter) {
  std::vector<RowRun> runs;
  int64_t row = 0;
  for (size_t section = 0; section < parameter.sections.size(); ++section) {
    const int64_t each = parameter.sections[section] / parameter.groups, within_group = row / parameter.groups;
    for (int64_t g = 0; g < parameter.groups; ++g, row += each)
      runs.push_back({section, g * parameter.rows() / parameter.groups + within_group, row, each});
  }
  return runs;
}

double Node::real(const std::string& option) const {
  const auto found = options.find(option);
  if (found == options.end() || found->second.size() != 1 || !std::isfinite(found->second[0]))
    fail("its option {} should be a finite number", option);
  return found->second[0];
}

int64_t Node::count(const std::string& option, int64_t least) const {
  const double value = real(option);
  if (value < static_cast<double>(least) || value > INT32_MAX || value != std::floor(value))
    fail("its option {} should be a whole number from {} to 2^31, but is {}", option, least, value);
  return static_cast<int64_t>(value);
}

Graph::Graph(const Architecture& architecture, const Description& description)
    : origin(fmt::format("the {} model of the plugin {}", architecture.model_type, architecture.plugin_name)),
      images(description.images) {
  const auto predicts = [](const DescribedOp& op) { return op.name == "predict"; };
  if (std::none_of(description.ops->begin(), description.ops->end(), predicts))
    fail("{} has no forward pass, so it can only be converted", origin);
  for (size_t i = 0; i < description.parameters().size(); ++i)
    parameters.push_back(described_parameter(description.parameters()[i], description.traits[i]));

  segments.push_back({"the embedding"});
  int64_t depth = 0;
  for (const DescribedOp& op : *description.ops) {
    const Part part = op.name == "tower" ? Part::tower : op.name == "aligner" ? Part::aligner : Part::language;
    if (op.name == "layer" || op.name == "head" || part != Part::language) {
      const std::string place = op.place.substr(0, op.place.find_last_not_of('.') + 1);
      segments.push_back(
          {op.name == "head" ? "the head" : place, nodes.size(), 0, op.name == "layer", depth, {}, part});
    }
    Node& node = nodes.emplace_back(Node{op, nullptr, nodes.size(), segments.size() - 1, nodes.size()});
    segments.back().end = nodes.size();
    if (architecture.ops.contains(op.name)) node.plugin_op = architecture.ops.at(op.name);
    try {
      connect(*this, node);
      if (op.name != "predict") continue;
      if (node.count("ahead") != ++depth) fail("predictions must look 1, 2 and so on tokens ahead, in that order");
      segments.back().is_layer = false;
    } catch (const Error& error) {
      fail("{} cannot run. It asks for '{}' at '{}': {}", origin, op.name, op.place, error.what());
    }
  }
  if (nodes.back().name != "predict") fail("{} does not end with a prediction", origin);
  for (const Parameter& parameter : parameters) {
    if (parameter.segments.empty()) fail("the forward pass of {} does not use {}", origin, parameter.name);
  }
}

size_t Graph::main_segments() const {
  return std::count_if(segments.begin(), segments.end(), [](const Segment& each) { return each.depth == 0; });
}

void Graph::add_adapter(size_t index, LowRank adapter, bool is_dora) {
  const Parameter base = parameters[index];
  const auto first = base.sections.begin() + static_cast<ptrdiff_t>(adapter.first_section);
  const std::vector<int64_t> sections(first, first + static_cast<ptrdiff_t>(adapter.section_count));
  const int64_t rows = std::accumulate(sections.begin(), sections.end(), int64_t{0});
  const auto add = [&](const char* part, Role role, const Dims& shape, Cut cut_if, std::vector<int64_t> its_sections) {
    const bool has_experts = base.has_experts && (!adapter.shared || role == Role::magnitude);
    parameters.push_back({.name = fmt::format("{}.lora{}.{}", base.name, adapter.first_section, part),
                          .shape = has_experts ? shape.with_leading(base.experts()) : shape,
                          .role = role,
                          .has_experts = has_experts,
                          .of_experts = base.has_experts,
                          .cut = base.cut == cut_if ? cut_if : Cut::none,
                          .sections = std::move(its_sections),
                          .segments = base.segments,
                          .trainable = true});
    for (const size_t segment : base.segments) segments[segment].parameters.push_back(parameters.size() - 1);
    return parameters.size() - 1;
  };
  adapter.left = add("left", Role::left, {rows, adapter.rank}, Cut::rows, sections);
  adapter.right = add("right", Role::right, {adapter.rank, base.columns()}, Cut::columns, {adapter.rank});
  if (is_dora) adapter.magnitude = add("magnitude", Role::magnitude, {rows}, Cut::rows, sections);
  parameters[index].adapters.push_back(adapter);
}

}  // namespace mbridge::graph
