#pragma once

#include "core/backends/op_context.hpp"
#include "core/graph/device/plugin_call.hpp"

namespace mbridge {

// Prepares or runs the plugin's kernel for a device, which is one of the ABI's. Fails if it has none.
void run_plugin_kernel(OpContext& context, const OpDefinition& op, int32_t device, mb_run& run);

// With a workspace of its own.
void run_plugin_reference(const ops::PluginCall& call);

}  // namespace mbridge
