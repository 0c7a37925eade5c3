#include "core/bridge/parallel_sizes.hpp"

#include "core/bridge/settings.hpp"

namespace mbridge {

void require_divisible(const Model& model, const ParallelSizes& sizes) {
  const auto require = [](const char* flag, int64_t ranks, const std::string& what, int64_t count) {
    if (count % ranks != 0)
      fail("{} {} does not divide {} ({}). The checkpoint is the same without the flag.", flag, ranks, what, count);
  };
  const auto require_setting = [&](const char* flag, int64_t ranks, const char* key) {
    if (matters(model.settings, key)) require(flag, ranks, key, count_of(model.settings, key));
  };
  for (const char* key : {"num_attention_heads", "mamba_num_heads", "mamba_num_groups", "linear_num_key_heads"})
    require_setting("--tp", sizes.tensor, key);
  // More ranks than groups may share each group.
  if (matters(model.settings, "num_query_groups") && sizes.tensor % count_of(model.settings, "num_query_groups") != 0) {
    require_setting("--tp", sizes.tensor, "num_query_groups");
  }
  require_setting("--pp", sizes.pipeline, "num_layers");
  if (sizes.expert > 1 && !matters(model.settings, "num_moe_experts"))
    fail("--ep {} was given, but the model has no experts", sizes.expert);
  require_setting("--ep", sizes.expert, "num_moe_experts");

  for (size_t i = 0; i < model.description.traits.size(); ++i) {
    const ParameterTraits& traits = model.description.traits[i];
    const TensorInfo& parameter = model.description.parameters()[i];
    if (traits.parallel_axis < 0 || traits.has(MB_VOCABULARY)) continue;
    const bool expert = traits.has(MB_EXPERTS);
    for (const ParameterTraits::Section& section : traits.sections) {
      const int64_t count =
          traits.parallel_axis == traits.row_axis() ? section.rows : parameter.shape[traits.parallel_axis];
      require(expert ? "--etp" : "--tp", expert ? sizes.expert_tensor : sizes.tensor, "a width of " + parameter.name,
              count);
    }
  }
}

}  // namespace mbridge
