#include "core/train/precision.hpp"

namespace mbridge::train {

using graph::DelayedScales;
using graph::Scheme;

std::unique_ptr<graph::LowPrecision> low_precision_of(const Recipe& recipe, const graph::Graph& graph,
                                                      const graph::Placement& placement, graph::Executor& executor) {
  static const std::map<std::string, graph::LowPrecision::Options> kRecipes{
      {"bf16_with_fp8_delayed_scaling_mixed", {Scheme::fp8_delayed}},
      {"bf16_with_fp8_current_scaling_mixed", {Scheme::fp8_current, 1, 1}},
      {"bf16_with_fp8_subchannel_scaling_mixed", {Scheme::fp8_blocks}},
      {"bf16_with_mxfp8_mixed", {Scheme::mxfp8}},
      {"bf16_with_nvfp4_mixed", {Scheme::nvfp4}},
      {"nemotron_h_bf16_with_fp8_current_scaling_mixed", {Scheme::fp8_current, 2, 2}},
      {"nanov2_bf16_with_fp8_current_scaling_mixed", {Scheme::fp8_blocks, 2, 2}},
      {"nemotron_3_super_bf16_with_nvfp4_mixed", {Scheme::nvfp4, 0, 14}},
      {"nemotron_3_ultra_bf16_with_nvfp4_mixed", {Scheme::nvfp4, 0, 16}}};
  if (recipe.mixed_precision == "fp32" || recipe.mixed_precision == "bf16_mixed") return nullptr;
  graph::LowPrecision::Options options = kRecipes.at(recipe.mixed_precision);
  const Recipe::Model& keys = recipe.model;
  if (keys.first_last_layers_bf16 == true && options.first_plain + options.last_plain == 0)
    options.first_plain = options.last_plain = 1;
  options.first_plain = keys.num_layers_at_start_in_bf16.value_or(options.first_plain);
  options.last_plain = keys.num_layers_at_end_in_bf16.value_or(options.last_plain);
  if (keys.first_last_layers_bf16 == false) options.first_plain = options.last_plain = 0;
  options.with_experts = keys.low_precision_experts;
  return std::make_unique<graph::LowPrecision>(graph, placement, executor, options);
}

TensorInfo scales_tensor(const std::string& matrix) {
  return {"optimizer.fp8_scales." + matrix, {DelayedScales::kOperands, 1 + DelayedScales::kHistory}, DType::f32};
}

void load_scales(const Source& saved, graph::LowPrecision& low_precision) {
  if (!low_precision.delayed_scales) return;
  DelayedScales::State state;
  for (const std::string& matrix : low_precision.delayed_scales->matrices()) {
    const TensorInfo info = scales_tensor(matrix);
    const std::optional<size_t> found = saved.find(info.name);
    if (!found || saved.tensor(*found).shape != info.shape) return;
    std::vector<float>& values = state[matrix] = std::vector<float>(element_count(info.shape));
    saved.read(*found, Box::whole(info.shape),
               Strided::dense(reinterpret_cast<std::byte*>(values.data()), DType::f32, info.shape));
  }
  saved.confirm_reads();
  low_precision.delayed_scales->load(state);
}

}  // namespace mbridge::train
