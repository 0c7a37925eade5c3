#include "core/bridge/verification.hpp"

#include "core/base/log.hpp"

namespace mbridge {
namespace {

bool stored_alike(const Source& first, const Source& second) {
  return first.tensors().size() == second.tensors().size() &&
         std::all_of(first.tensors().begin(), first.tensors().end(), [&](const TensorInfo& tensor) {
           const std::optional<size_t> match = second.find(tensor.name);
           return match && second.tensor(*match).shape == tensor.shape;
         });
}

// The Hugging Face model is the reference, so a setting that the run contradicts is an error that names it.
Verification across_formats(const Checkpoint& hf, const Checkpoint& megatron, ModelOptions model_options,
                            const CompareOptions& options, const Registry& registry) {
  model_options.reference = hf;
  const Model model = open_model(megatron, model_options, registry);
  // Quantised weights are decoded as an import to this dtype would have.
  const quantised::Decoded decoded = quantised::open_quantised(hf, main_dtype(*model.parameters));
  const std::shared_ptr<const Source> values = decoded ? quantised::in_model_order(decoded) : hf.stored;
  Verification result{compare_sources(*values, *model.hf_view(), options), {}};
  std::set<std::string> dropped(model.description.derived.begin(), model.description.derived.end());
  if (model_options.drop_mtp) {
    const FormChooser as_stored = form_chooser({}, values.get(), {});
    const ModelConfig whole = ModelConfig::read(hf.hf_folder / kConfigFile, registry, as_stored);
    const Description with_mtp = whole.architecture->describe(whole.settings, as_stored);
    for (const TensorInfo& tensor : with_mtp.hf_tensors()) dropped.insert(tensor.name);
    for (const TensorInfo& tensor : model.description.hf_tensors()) dropped.erase(tensor.name);
  }
  std::erase_if(result.tensors.differences,
                [&](const TensorDifference& difference) { return dropped.contains(difference.name); });
  return result;
}

// Without a plugin that understands both, they can still be compared as they are stored.
Verification within_format(const Checkpoint& first, const Checkpoint& second, const ModelOptions& model_options,
                           const CompareOptions& options, const Registry& registry) {
  std::optional<std::pair<Model, Model>> models;
  try {
    models.emplace(open_model(first, model_options, registry), open_model(second, model_options, registry));
  } catch (const UsageError&) {
    throw;
  } catch (const Error& error) {
    log::warning("comparing the tensors as they are stored, and no settings: {}", error.what());
    return {compare_sources(*first.stored, *second.stored, options), {}};
  }
  const auto& [ours, theirs] = *models;
  const bool as_stored =
      !model_options.drop_mtp && first.format != "mp_rank" && stored_alike(*first.stored, *second.stored);
  const bool same_forms = ours.description.forms == theirs.description.forms;
  // Otherwise a stored copy that differs from its original would not be looked at.
  for (const Model* model : {&ours, &theirs}) {
    if (!as_stored) model->require_equal_copies(options.threads);
  }
  return {as_stored    ? compare_sources(*first.stored, *second.stored, options)
          : same_forms ? compare_sources(*ours.hf_view(), *theirs.hf_view(), options)
                       : compare_sources(*ours.parameters, *theirs.parameters, options),
          differences(ours.settings, theirs.settings)};
}

}  // namespace

Verification verify(const Checkpoint& first, const Checkpoint& second, const ModelOptions& model_options,
                    const CompareOptions& options, const Registry& registry) {
  if (first.is_megatron == second.is_megatron) return within_format(first, second, model_options, options, registry);
  return across_formats(first.is_megatron ? second : first, first.is_megatron ? first : second, model_options, options,
                        registry);
}

}  // namespace mbridge
