// The one recipe for all ops of plugins. `heads` and `widths` list the inputs' sizes, and `parameters` the parameters'
// widths if they are not 1. With `state=1` the op goes on from a state, and has no backward pass. Other keys are
// options.
#include "core/backends/suite/suite.hpp"
#include "core/backends/suite/trial.hpp"
#include "core/base/text.hpp"
#include "core/graph/device/plugin_call.hpp"

namespace mbridge::suite {

std::vector<std::string> plugin_cases(const OpDefinitions& ops) {
  std::vector<std::string> cases;
  for (const auto& [name, op] : ops) {
    for (const std::string& text : op->cases) add_in_both_dtypes(cases, fmt::format("{} {}", name, text));
  }
  return cases;
}

void follow_plugin_recipe(Case& c, Trial& t) {
  const OpDefinition& definition = *c.plugin_op;
  const auto [documents, tokens] = documents_of(c, t);
  const std::vector<int32_t> heads = c.sizes("heads"), widths = c.sizes("widths");
  std::vector<int32_t> parameter_widths = c.sizes("parameters");
  if (parameter_widths.empty()) parameter_widths.resize(definition.parameter_starts.size(), 1);
  const auto lists = [](const std::vector<int32_t>& sizes, size_t count) {
    return sizes.size() == count && std::ranges::count(sizes, 0) == 0;
  };
  if (!lists(heads, definition.inputs) || !lists(widths, definition.inputs) ||
      !lists(parameter_widths, definition.parameter_starts.size())) {
    throw UsageError(fmt::format("case '{}': heads and widths must list {} sizes above 0, and any parameters {}",
                                 printable(c.text), definition.inputs, definition.parameter_starts.size()));
  }
  const bool has_state = c.flag("state");

  ops::PluginCall call{.definition = c.plugin_op, .documents = documents};
  for (const std::string& key : c.unread_keys()) call.options[key] = {c.number(key)};
  for (size_t i = 0; i < heads.size(); ++i)
    call.inputs.push_back(t.input(fmt::format("x{}", i), {tokens, heads[i], widths[i]}));
  for (size_t i = 0; i < parameter_widths.size(); ++i) {
    const Draw draw{.mean = definition.parameter_starts[i] == MB_START_TIME_STEP ? -3.F : 0.F, .dtype = DType::f32};
    call.parameters.push_back(t.input(fmt::format("p{}", i), {1, call.heads(), parameter_widths[i]}, draw));
  }
  const mb_op_sizes sizes = call.sizes();
  const Extents result{tokens, call.heads(), sizes.result_width};
  call.y = t.output("y", result);
  if (has_state) {
    const Extents state{documents.count(), call.heads(), sizes.state_width};
    if (state.width > 0) call.state = t.updated(t.input("state", state, {.dtype = DType::f32}));
    t.forward = {call.op()};
    return;
  }
  if (sizes.saved_width > 0) call.saved = t.temporary({tokens, call.heads(), sizes.saved_width}, DType::f32);
  t.forward = {call.op()};

  call.y = {};
  call.dy = t.input("dy", result);
  for (size_t i = 0; i < heads.size(); ++i)
    call.dinputs.push_back(t.output(fmt::format("dx{}", i), {tokens, heads[i], widths[i]}));
  for (size_t i = 0; i < call.parameters.size(); ++i)
    call.dparameters.push_back(t.accumulator(fmt::format("dp{}", i), call.parameters[i]));
  t.backward = {call.op()};
}

}  // namespace mbridge::suite
