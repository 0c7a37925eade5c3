#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/config_dtype.hpp"
#include "core/bridge/model.hpp"
#include "core/bridge/offsets.hpp"
#include "core/bridge/tensor_audit.hpp"

namespace mbridge {
namespace {

// From here on the model is the unquantised one that its files decode to.
void decode(Model& model) {
  const quantised::DecodedSource& decoded = *model.decoded;
  model.stored_values = quantised::in_model_order(model.decoded);
  model.forget_quantisation();
  for (const auto& place : dtype_places(model.hf)) model.hf[place] = name_of(main_dtype(decoded));
  for (const auto& [scheme, count] : decoded.weights_by_scheme()) log::info("{} weights are {}", count, scheme);
  std::vector<std::string> calibrated;
  for (const size_t extra : decoded.extras()) {
    const std::string& name = decoded.files().tensor(extra).name;
    if (quantised::is_calibration(name)) calibrated.push_back(name);
  }
  if (!calibrated.empty())
    log::info("only --quantize source keeps the scales of activations and caches: {}", list_some(calibrated, 1));
}

// Accounts for what is stored and left behind: tensors that follow from the config, and dropped prediction layers.
void drop_by_rule(const Description& kept, const Description& all, const Source& stored, TensorAudit& audit) {
  std::vector<std::string> derived;
  for (const std::string& name : all.derived) {
    if (const auto found = stored.find(name)) {
      audit.account_for(*found);
      derived.push_back(name);
    }
  }
  if (!derived.empty()) log::info("leaving out what follows from the config: {}", list_some(derived, 1));
  if (&kept == &all) return;
  for (const TensorInfo& tensor : all.hf_tensors()) {
    if (const auto found = stored.find(tensor.name)) audit.account_for(*found);
  }
}

}  // namespace

void bind_hf(Model& model, const ModelOptions& options, const Registry& registry) {
  if (options.reference || !options.settings.empty() || !options.model_type.empty()) {
    throw UsageError(
        fmt::format("{} is a Hugging Face model with a config of its own; a reference, --set and --model-type are for "
                    "Megatron checkpoints",
                    model.checkpoint.name));
  }
  static_cast<ModelConfig&>(model) = ModelConfig::read(model.checkpoint.hf_folder / kConfigFile, registry,
                                                       form_chooser({}, model.checkpoint.stored.get(), {}));
  model.stored_values = model.checkpoint.stored;
  model.decoded = quantised::open_quantised(model.checkpoint, options.decoded_dtype);
  if (model.decoded) decode(model);
  const Source& stored = *model.stored_values;
  require_plain_floats(stored);

  const FormChooser as_stored = form_chooser({}, &stored, {});
  std::optional<Description> with_mtp;
  if (options.drop_mtp) {
    with_mtp = model.architecture->describe(model.settings, as_stored);
    model.drop_mtp();
  }
  model.description = model.architecture->describe(model.settings, as_stored);
  const Description& description = model.description;

  TensorAudit audit(stored);
  for (const TensorInfo& tensor : description.hf_tensors()) audit.expect(tensor.name, tensor.shape);
  drop_by_rule(description, with_mtp ? *with_mtp : description, stored, audit);
  const bool may_lack_mtp = truthy(model.settings["mtp_num_layers"]) && !audit.missing_names().empty();
  audit.conclude(
      model.checkpoint.name, fmt::format("the {} model of {}", model.architecture->model_type, model.origin),
      may_lack_mtp
          ? "transformers saves no MTP layers, even if the config counts them: --drop-mtp goes on without them."
          : "Is the config from another model, or are the files incomplete?");

  for (const Description::Copy& copy : description.copies) {
    model.stored_copies.emplace_back(*stored.find(description.hf_tensors()[copy.tensor].name),
                                     *stored.find(description.hf_tensors()[copy.original].name));
  }
  model.parameters = model.decoded
                         ? quantised::mapped(model.decoded, description.mapping)
                         : std::make_shared<MappedSource>(model.stored_values, description.mapping, kMegatron);
  model.parameters = with_offsets(model.parameters, description, kMegatron);
  model.hf_layout = HfLayout::of_files(stored, description.forms);
  model.hf_layout.forms.insert(model.forms.begin(), model.forms.end());
  if (options.fused_experts) {
    model.description = model.architecture->describe(model.settings, form_chooser(options, &stored, {}));
  } else {
    model.parameters_as_stored = model.parameters;
  }
}

}  // namespace mbridge
