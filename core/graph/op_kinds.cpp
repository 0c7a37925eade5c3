#include "core/graph/op_kinds.hpp"

namespace mbridge::graph {

const OpKind* find_op_kind(std::string_view name) {
  constexpr auto kMarker = [](Pass& /*pass*/, const Node& /*node*/, Inputs /*inputs*/) { return Value(); };
  static const std::vector<OpKind> kinds{
      {"layer", kMarker, 0, 0, {}, 0, false},
      {"head", kMarker, 0, 0, {}, 0, false},
      {"tower", kMarker, 0, 0, {}, 0, false},
      {"aligner", kMarker, 0, 0, {}, 0, false},
      {"carry", kMarker, 0, 0, {Role::carried}, 1, false},
      {"embedding", run_embedding, 0, 0, {Role::table}, 1},
      {"predict", run_predict, 1, 1, {Role::table}, 1, false, Rows::tokens},
      {"linear", run_linear, 1, 1, {Role::matrix, Role::bias}, 1},
      {"section", run_section, 1, 1},
      {"heads", run_heads, 1, 1},
      {"columns", run_columns, 1, 1},
      {"join", run_join, 2, 2},
      {"add", run_add, 2, 2},
      {"rms_norm", run_rms_norm, 1, 2, {Role::gain}, 1},
      {"layer_norm", run_rms_norm, 1, 1, {Role::gain, Role::bias}, 1},
      {"rope", run_rope, 1, 1},
      {"swiglu", run_activation, 2, 2},
      {"clamped_glu", run_activation, 2, 2},
      {"sigmoid_gate", run_activation, 2, 2},
      {"relu_squared", run_activation, 1, 1},
      {"gelu", run_activation, 1, 1},
      {"attention", run_attention, 3, 3, {Role::sinks}},
      {"route", run_route, 1, 1, {Role::steering}, 0, true, Rows::tokens},
      {"dispatch", run_dispatch, 2, 2},
      {"combine", run_combine, 1, 1},
      {"convolution", run_convolution, 1, 1, {Role::taps, Role::taps}, 1, true, Rows::tokens},
      {"scan", run_scan, 4, 4, {Role::a_log, Role::dt_bias, Role::skip}, 3, true, Rows::tokens},
      {"patches", run_patches, 0, 0, {Role::matrix, Role::bias}, 1},
      {"grid_embedding", run_grid_embedding, 1, 1, {Role::table}, 1, true, Rows::patches},
      {"merge_patches", run_merge_patches, 1, 1, {}, 0, true, Rows::patches},
      {"add_images", run_add_images, 2, 2},
  };
  const auto found = std::find_if(kinds.begin(), kinds.end(), [&](const OpKind& kind) { return kind.name == name; });
  return found == kinds.end() ? nullptr : &*found;
}

const OpKind& plugin_op_kind() {
  static const OpKind kind{"", run_plugin_op, 0, 0, {}, 0, true, Rows::tokens};
  return kind;
}

}  // namespace mbridge::graph
