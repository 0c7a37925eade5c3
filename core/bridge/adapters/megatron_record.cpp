#include "core/bridge/adapters/megatron_record.hpp"

#include "core/bridge/adapters/megatron_layout.hpp"
#include "core/bridge/run_config.hpp"

namespace mbridge {
namespace {

constexpr const char* kPeftLayoutKey = "peft_layout";

}  // namespace

Json read_adapter_record(const Checkpoint& checkpoint) {
  const Source& stored = *checkpoint.stored;
  const AdapterLayout layout = layout_of(stored).value();
  const bool is_dora = std::any_of(stored.tensors().begin(), stored.tensors().end(), [](const TensorInfo& tensor) {
    return tensor.name.ends_with(".weight_magnitude") || tensor.name.ends_with(kOwnMagnitude);
  });
  Json record = {{"layout", kLayoutNames[static_cast<int>(layout)]}, {"type", is_dora ? "dora" : "lora"}};
  const auto take = [&](const char* key, const Json& value) {
    const bool fits = std::string_view(key) == "base" ? value.is_string() && truthy(value) : value.is_number();
    if (fits) record[key] = value;
  };
  const Path run_config = checkpoint.folder / kRunConfigFile;
  if (layout == AdapterLayout::swift) {
    const Json arguments = saved_arguments(checkpoint);
    take("rank", member(arguments, "lora_rank"));
    take("alpha", member(arguments, "lora_alpha"));
    take("dropout", member(arguments, "lora_dropout"));
    take("base", member(arguments, "model"));
    take("base", member(arguments, "mcore_model"));
    if (truthy(member(arguments, "use_rslora"))) record["rslora"] = true;
  } else if (std::filesystem::exists(run_config)) {
    const Json peft = read_run_config_section(run_config, "peft");
    const Json& type = member(peft, "_target_");
    const std::set<std::string> known{"LoRA", "VLMLoRA", "CanonicalLoRA", "DoRA"};
    if (type.is_string() && !known.contains(leaf_of(type.get<std::string>())))
      fail("{} has the peft class {}, which is not known to be plain W + s*B*A", run_config.string(), show(type));
    take("rank", member(peft, "dim"));
    take("alpha", member(peft, "alpha"));
    take("dropout", member(peft, "dropout"));
    take("base", member(read_run_config_section(run_config, "checkpoint"), "pretrained_checkpoint"));
    if (truthy(member(peft, "normalize_moe_lora"))) record["normalize_moe_lora"] = true;
  }
  take("base", member(member(checkpoint.provenance, "base"), "name"));
  take("tp", member(checkpoint.saved.values, "tensor_model_parallel_size"));
  return record;
}

std::optional<PeftLayout> recorded_peft_layout(const Json& provenance) {
  const Json& record = member(provenance, kPeftLayoutKey);
  if (!record.is_object()) return std::nullopt;
  PeftLayout layout{.swaps_expert_factors = truthy(member(record, "swaps_expert_factors"))};
  for (const auto& [form, present] : member(record, "forms").items()) layout.forms[form] = truthy(present);
  return layout;
}

void record_peft_layout(const PeftLayout& layout, Json& provenance) {
  provenance[kPeftLayoutKey] = {{"forms", layout.forms}, {"swaps_expert_factors", layout.swaps_expert_factors}};
}

}  // namespace mbridge
