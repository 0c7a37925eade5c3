#include "core/bridge/adapters/base_check.hpp"
#include "core/bridge/adapters/jobs.hpp"
#include "core/bridge/adapters/megatron_record.hpp"
#include "core/bridge/adapters/peft_config.hpp"
#include "core/bridge/megatron_names.hpp"
#include "core/bridge/mtp_form.hpp"
#include "core/formats/run_folder.hpp"

namespace mbridge {

Json summarise_adapter(const Checkpoint& adapter) {
  Json summary = adapter.is_megatron ? read_adapter_record(adapter) : PeftConfig(adapter.folder).record();
  std::set<std::string> targets;
  std::set<std::string> in_full;
  for (const TensorInfo& tensor : adapter.stored->tensors()) {
    const std::string name = replaced(replaced(tensor.name, kBaseLayer, ""), kSwiftSavedModule, "");
    const size_t end = std::min(name.find(".lora_"), name.find(".adapter."));
    if (end != std::string::npos) targets.insert(leaf_of(name.substr(0, end)));
    if (end == std::string::npos) in_full.insert(leaf_of(module_of(name)) + "." + leaf_of(name));
  }
  summary["targets"] = targets;
  if (!in_full.empty()) summary["full_tensors"] = in_full;
  return summary;
}

std::optional<Path> recorded_base(const Checkpoint& adapter) {
  Path folder = read_adapter_record(adapter).value("base", "");
  // A run that was the base may have gone on since.
  const Json& iteration = member(member(adapter.provenance, "base"), "iteration");
  if (iteration.is_number_integer() && std::filesystem::is_directory(folder) && !is_iteration(folder))
    folder /= iteration_name(iteration);
  const bool unmistakable = folder.is_absolute() || member(adapter.provenance, kBaseSampleKey).is_array();
  std::error_code unreadable;
  return unmistakable && std::filesystem::is_directory(folder, unreadable) ? std::optional(folder) : std::nullopt;
}

Model describe_base(const Checkpoint& adapter, const ModelOptions& options, const Registry& registry) {
  Model base;
  base.checkpoint = options.reference.value_or(adapter);
  ModelConfig& config = base;
  SavedSettings saved = base.checkpoint.saved;
  saved.apply(options.settings);
  const Source* files = base.checkpoint.is_megatron ? nullptr : base.checkpoint.stored.get();
  const bool adapts_mtp = std::ranges::any_of(adapter.stored->tensors(), is_mtp, &TensorInfo::name);
  const FormChooser choose = form_chooser({}, files, {{kMtpForm, adapts_mtp}});
  if (!base.checkpoint.hf_folder.empty()) {
    config = ModelConfig::read(base.checkpoint.hf_folder / kConfigFile, registry, choose);
  } else if (saved.complete() && saved.real_vocabulary) {
    config = ModelConfig::infer(saved, *saved.real_vocabulary, options.model_type, registry);
  } else {
    fail("{} does not describe the adapter's base. Name it with --hf-model.", base.checkpoint.folder.string());
  }
  if (options.drop_mtp) config.drop_mtp();
  base.description = base.architecture->describe(base.settings, choose);
  return base;
}

}  // namespace mbridge
