#include "core/bridge/quantised/quantise.hpp"

#include <set>

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/quantised/output_formats.hpp"

namespace mbridge::quantised {
namespace {

// Loaders quantise this module unless told not to, even where it is tied and so has no tensor.
constexpr const char* kHeadModule = "lm_head";

// What the plugin's description says of a Hugging Face tensor.
struct Use {
  bool quantisable = false;
  bool expert = false;
  bool transposed = false;
  size_t group = SIZE_MAX;  // the same for tensors that servers fuse
};

std::string parent_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

std::vector<Use> uses_of(const Description& description) {
  std::vector<Use> uses(description.hf_tensors().size());
  std::map<std::pair<std::string, int64_t>, size_t> groups;
  for (const Piece& piece : description.mapping->pieces) {
    const View& hf = piece.views[kHf];
    const View& megatron = piece.views[kMegatron];
    const ParameterTraits& traits = description.traits[megatron.tensor];
    const int input_axis = traits.row_axis() + 1;
    Use& use = uses[hf.tensor];
    use.expert = traits.has(MB_EXPERTS);
    use.quantisable = traits.has(MB_QUANTISABLE) && megatron.origin.rank() == input_axis + 1 &&
                      (hf.origin.rank() == 2 || (hf.origin.rank() == 3 && use.expert));
    for (int k = 0; use.quantisable && k < piece.size.rank(); ++k)
      use.transposed |= megatron.axis[k] == input_axis && hf.axis[k] != hf.origin.rank() - 1;
    const std::string& name = description.parameters()[megatron.tensor].name;
    const std::pair key(traits.has(MB_SERVED_TOGETHER) ? parent_of(parent_of(name)) : name,
                        use.expert ? megatron.origin[0] : 0);
    use.group = groups.try_emplace(key, groups.size()).first->second;
  }
  return uses;
}

bool any_transposed(const std::vector<Use>& uses) {
  return std::any_of(uses.begin(), uses.end(), [](const Use& use) { return use.transposed; });
}

// Whether the loaders of a format can take a tensor. Only FP8 has short blocks.
bool suits(const OutputFormat& format, const TensorInfo& tensor, const Use& use) {
  const int64_t inputs = tensor.shape[tensor.shape.rank() - (use.transposed ? 2 : 1)];
  const BlockScheme& scheme = format.encoding.scheme;
  return use.transposed == format.encoding.transposed && (scheme.rows > 1 || inputs % scheme.columns == 0) &&
         (tensor.shape.rank() == 2 || format.loader != Loader::compressed_tensors);
}

// Loaders hold a layer's experts in one module, so those are quantised all or none.
std::vector<bool> select(const OutputFormat& format, const Source& values, const std::vector<Use>& uses) {
  std::vector<bool> selected(uses.size());
  bool experts_suit = true;
  for (size_t i = 0; i < uses.size(); ++i) {
    selected[i] = uses[i].quantisable && suits(format, values.tensor(i), uses[i]);
    experts_suit &= selected[i] || !(uses[i].quantisable && uses[i].expert);
  }
  std::vector<std::string> unsuited;
  for (size_t i = 0; i < uses.size(); ++i) {
    if (uses[i].expert && !experts_suit) selected[i] = false;
    if (uses[i].quantisable && !selected[i] && (uses[i].expert || !format.encoding.transposed))
      unsuited.push_back(fmt::format("{} {}", values.tensor(i).name, to_string(values.tensor(i).shape)));
  }
  const std::string reason = any_transposed(uses) && !format.encoding.transposed
                                 ? "loaders take this model's experts only as mxfp4"
                                 : fmt::format("{} needs a multiple of {} inputs, in all experts or none", format.name,
                                               format.encoding.scheme.columns);
  if (std::find(selected.begin(), selected.end(), true) == selected.end()) {
    if (unsuited.empty()) fail("the model's plugin marks no weight as quantisable");
    fail("no tensor can be quantised, as {}: {}", reason, list_some(unsuited, 3));
  }
  if (!unsuited.empty()) log::warning("some tensors stay unquantised, as {}: {}", reason, list_some(unsuited, 3));
  return selected;
}

QuantisedModel encode_anew(const Model& model, const std::shared_ptr<const Source>& values, bool tall,
                           const ConversionOptions& options) {
  const std::vector<Use> uses = uses_of(model.description);
  const OutputFormat format = output_format(options.quantise, any_transposed(uses));
  const std::vector<bool> selected = select(format, *values, uses);
  const auto tensors = std::make_shared<EncodedSource>(values, nullptr, tall, options.output.threads);
  std::set<std::string> plain_modules{kHeadModule};
  bool has_experts = false;
  for (size_t i = 0; i < uses.size(); ++i) {
    const TensorInfo& tensor = values->tensor(i);
    if (selected[i]) {
      tensors->add_encoded(i, format.encoding, uses[i].group);
      has_experts |= uses[i].expert;
      continue;
    }
    tensors->add_plain(i);
    if (!uses[i].quantisable && !(tensor.shape.rank() == 2 && tensor.name.ends_with(".weight"))) continue;
    plain_modules.insert(parent_of(tensor.name));
    // transformers fuses the modules of single experts, "experts.N.name", into their grandparent.
    if (uses[i].expert && tensor.shape.rank() == 2) plain_modules.insert(parent_of(parent_of(parent_of(tensor.name))));
  }
  if (has_experts && format.loader == Loader::compressed_tensors && format.name != "mxfp4") {
    log::warning(
        "transformers 5.17 misreads the scales of experts in {}, whoever wrote them. Serve this model with vLLM.",
        format.stored_as);
  }
  return {tensors, {{kConfigKey, format.config({plain_modules.begin(), plain_modules.end()})}}};
}

// The model whose format is to be restored. An export fetches no weights of a reference on the hub until here.
Checkpoint original_of(const Model& model, const OutputOptions& options) {
  if (!model.checkpoint.is_megatron) return model.checkpoint;
  if (!model.reference || model.reference->is_megatron)
    throw UsageError("--quantize source needs --hf-model: the quantised Hugging Face model whose format to restore");
  if (model.reference->stored) return *model.reference;
  return open_checkpoint({.name = model.reference->name,
                          .revision = model.reference->commit,
                          .need = options.dry_run ? Need::headers : Need::weights,
                          .show_progress = options.show_progress});
}

// Scales of activations and the like stay, unless their layer has been dropped.
void add_extras(const DecodedSource& original, const Source& values, EncodedSource& tensors) {
  std::set<std::string> modules;
  for (const TensorInfo& tensor : values.tensors()) {
    std::string name = tensor.name;
    while (name.find('.') != std::string::npos && modules.insert(name = parent_of(name)).second) continue;
  }
  for (const size_t extra : original.extras()) {
    const std::string module = parent_of(original.files().tensor(extra).name);
    if (modules.contains(module) || (module.ends_with(".attn") && modules.contains(parent_of(module))))
      tensors.add_extra(extra);
  }
}

QuantisedModel restore(const Model& model, const std::shared_ptr<const Source>& values, bool tall,
                       const ConversionOptions& options) {
  const Checkpoint checkpoint = original_of(model, options.output);
  const Decoded original = model.decoded ? model.decoded : open_quantised(checkpoint, DType::bf16);
  if (!original || original->weights_by_scheme().empty())
    fail("{} is not quantised, so --quantize source has no format to restore. Name a format instead.", checkpoint.name);

  const std::vector<Use> uses = uses_of(model.description);
  const auto tensors = std::make_shared<EncodedSource>(values, original, tall, options.output.threads);
  for (size_t i = 0; i < uses.size(); ++i) {
    const TensorInfo& tensor = values->tensor(i);
    const std::optional<size_t> found = original->find(tensor.name);
    const Packing* packing = found ? original->packing(*found) : nullptr;
    const bool turned = packing != nullptr && packing->encoding.transposed;
    if (!found ||
        (packing != nullptr && packing->shape != (turned ? with_last_two_swapped(tensor.shape) : tensor.shape))) {
      fail("{} has no {} of shape {}, so its format cannot be restored. Is it another model, or another expert layout?",
           checkpoint.name, tensor.name, to_string(tensor.shape));
    }
    packing != nullptr ? tensors->add_restored(i, *packing, uses[i].group) : tensors->add_plain(i);
  }
  add_extras(*original, *values, *tensors);

  QuantisedModel result{tensors, Json::object()};
  const Path path = checkpoint.hf_folder / kConfigFile;
  const Json config = parse_json_object(read_text(path), path.string());
  for (const char* key : {kConfigKey, "dtype", "torch_dtype"}) {
    if (config.contains(key) && (key == kConfigKey || !options.dtype)) result.config_entries[key] = config[key];
  }
  if (const Path file = checkpoint.hf_folder / kModelOptFile; std::filesystem::exists(file))
    result.side_files.push_back({kModelOptFile, read_text(file)});
  return result;
}

}  // namespace

std::optional<Model> unfused_for_format(const Model& model, const ConversionOptions& options) {
  if (options.quantise.empty() || options.quantise == kSourceFormat ||
      output_format(options.quantise, false).loader != Loader::compressed_tensors)
    return std::nullopt;
  const Forms& forms = model.description.forms;
  Model unfused = model;
  unfused.description =
      model.architecture->describe(model.settings, form_chooser({.fused_experts = false}, nullptr, forms));
  if (unfused.description.forms == forms) return std::nullopt;
  if (member(options.recorded, "expert_layout") == "fused")
    throw UsageError(fmt::format("{} has no form for fused experts. Leave out --expert-layout.", options.quantise));
  log::info("{} has no form for fused experts, so each gets tensors of its own", options.quantise);
  unfused.parameters_as_stored.reset();
  return unfused;
}

QuantisedModel quantise(const Model& model, const std::shared_ptr<const Source>& values,
                        const ConversionOptions& options) {
  const bool tall = !model.checkpoint.is_megatron && !model.decoded;
  return (options.quantise == kSourceFormat ? restore : encode_anew)(model, values, tall, options);
}

}  // namespace mbridge::quantised
