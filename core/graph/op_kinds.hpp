#pragma once

#include "core/graph/pass.hpp"

// The ops that a plugin may ask for. Each runs its forward pass and records its backward pass.
namespace mbridge::graph {

using Inputs = std::vector<Value>&;  // an op may drop them early
using RunOp = Value(Pass& pass, const Node& node, Inputs inputs);

struct OpKind {
  std::string_view name;
  RunOp* run;
  size_t least_inputs, most_inputs;
  std::vector<Role> roles;
  size_t least_parameters = 0;
  bool has_result = true;
  std::optional<Rows> only;  // unless it takes both
};

const OpKind* find_op_kind(std::string_view name);
const OpKind& plugin_op_kind();  // its inputs and parameters are in each op's definition

RunOp run_section, run_heads, run_columns, run_join, run_add;              // glue.cpp
RunOp run_embedding, run_rms_norm, run_rope, run_activation;               // layers.cpp
RunOp run_patches, run_grid_embedding, run_merge_patches, run_add_images;  // images.cpp
RunOp run_linear;                                                          // linear.cpp
RunOp run_attention, run_convolution, run_scan, run_plugin_op;             // mixers.cpp
RunOp run_route;                                                           // router.cpp
RunOp run_dispatch, run_combine;                                           // dispatch.cpp
RunOp run_predict;                                                         // head.cpp

}  // namespace mbridge::graph
