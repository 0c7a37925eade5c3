#include "core/bridge/quantised/quantise.hpp"

#include <set>

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/adapters/projections.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/config_dtype.hpp"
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

bool is_quantisable(const Piece& piece, const ParameterTraits& traits) {
  const int hf_rank = piece.views[kHf].origin.rank();
  return traits.has(MB_QUANTISABLE) && piece.views[kMegatron].origin.rank() == traits.row_axis() + 2 &&
         (hf_rank == 2 || (hf_rank == 3 && traits.has(MB_EXPERTS)));
}

// Megatron's last axis is always the inputs.
bool is_transposed(const Piece& piece) {
  const auto is_last = [&](int side, int k) {
    return piece.views[side].axis[k] == piece.views[side].origin.rank() - 1;
  };
  for (int k = 0; k < piece.size.rank(); ++k) {
    if (is_last(kMegatron, k) && !is_last(kHf, k)) return true;
  }
  return false;
}

std::vector<Use> uses_of(const Description& description) {
  std::vector<Use> uses(description.hf_tensors().size());
  std::map<std::pair<std::string, int64_t>, size_t> groups;
  for (const Piece& piece : description.mapping->pieces) {
    const View& megatron = piece.views[kMegatron];
    const ParameterTraits& traits = description.traits[megatron.tensor];
    const std::string& name = description.parameters()[megatron.tensor].name;
    const bool expert = traits.has(MB_EXPERTS);
    const std::pair key(traits.has(MB_SERVED_TOGETHER) ? parent_of(parent_of(name)) : name,
                        expert ? megatron.origin[0] : 0);
    const bool quantisable = is_quantisable(piece, traits);
    uses[piece.views[kHf].tensor] = {quantisable, expert, quantisable && is_transposed(piece),
                                     groups.try_emplace(key, groups.size()).first->second};
  }
  return uses;
}

// Whether the loaders of a format can take a tensor. Only FP8 has short blocks.
constexpr const char* kLoadedPrefixForm = "model_prefix";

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
  const auto wrong_layout = [&](const Use& use) { return use.transposed && !format.encoding.transposed; };
  const std::string reason = std::any_of(uses.begin(), uses.end(), wrong_layout)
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

// The files are right, but one common loader gives wrong weights for them without a word.
void warn_of_loader_faults(const OutputFormat& format, const Source& values, const std::vector<Use>& uses,
                           const std::vector<bool>& selected) {
  const BlockScheme& scheme = format.encoding.scheme;
  const auto ends_short = [](int64_t size, int64_t block) { return size > block && size % block != 0; };
  for (size_t i = 0; i < uses.size(); ++i) {
    if (!selected[i]) continue;
    const Dims shape = format.encoding.matrix_shape(values.tensor(i).shape);
    const bool short_blocks =
        ends_short(shape[shape.rank() - 2], scheme.rows) || ends_short(shape.back(), scheme.columns);
    if (!short_blocks && !(uses[i].expert && scheme.outer != OuterScale::none)) continue;
    log::warning(
        "transformers 5.17 misreads {}, such as {}. Use a server, or decode with `quantize --format bf16`.",
        short_blocks ? "weights with short blocks unless it has an FP8 GPU" : "experts that have a global scale",
        values.tensor(i).name);
    return;
  }
}

QuantisedModel encode_anew(const Model& model, const std::shared_ptr<const Source>& values, bool tall,
                           const ConversionOptions& options) {
  const std::vector<Use> uses = uses_of(model.description);
  const OutputFormat format = output_format(options.quantise, has_transposed_weights(model.description));
  const std::vector<bool> selected = select(format, *values, uses);
  const auto tensors = std::make_shared<EncodedSource>(values, nullptr, tall, options.output.threads);
  // Loaders match the list against the modules of the loaded model, whose prefix may not be that of the files.
  Forms forms = model.description.forms;
  const bool renamed = forms.contains(kLoadedPrefixForm) && !std::exchange(forms[kLoadedPrefixForm], true);
  const Description loaded =
      renamed ? model.architecture->describe(model.settings, form_chooser({}, nullptr, forms)) : Description();
  std::set<std::string> plain_modules{kHeadModule};
  for (size_t i = 0; i < uses.size(); ++i) {
    const TensorInfo& tensor = values->tensor(i);
    if (selected[i]) {
      tensors->add_encoded(i, format.encoding, uses[i].group);
      continue;
    }
    tensors->add_plain(i);
    if (!uses[i].quantisable && !(tensor.shape.rank() == 2 && tensor.name.ends_with(".weight"))) continue;
    for (const std::string& name : {tensor.name, renamed ? loaded.hf_tensors().at(i).name : tensor.name}) {
      plain_modules.insert(parent_of(name));
      // transformers fuses the modules of single experts, "experts.N.name", into their grandparent.
      if (uses[i].expert && tensor.shape.rank() == 2) plain_modules.insert(parent_of(parent_of(parent_of(name))));
    }
  }
  warn_of_loader_faults(format, *values, uses, selected);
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
  const auto tensors = std::make_shared<EncodedSource>(values, checkpoint.stored, tall, options.output.threads);
  std::string new_head;
  for (size_t i = 0; i < uses.size(); ++i) {
    const TensorInfo& tensor = values->tensor(i);
    const std::optional<size_t> found = original->find(tensor.name);
    const Packing* packing = found ? original->packing(*found) : nullptr;
    // The model may have been untied since, or made a classifier.
    const bool is_new_head = !found && (parent_of(tensor.name) == kHeadModule || tensor.name == kScoreTensor);
    if (is_new_head) new_head = parent_of(tensor.name);
    if ((!found && !is_new_head) ||
        (packing != nullptr && packing->shape != packing->encoding.matrix_shape(tensor.shape))) {
      fail("{} has no {} of shape {}, so its format cannot be restored. Is it another model, or another expert layout?",
           checkpoint.name, tensor.name, to_string(tensor.shape));
    }
    packing != nullptr ? tensors->add_restored(i, *packing, uses[i].group) : tensors->add_plain(i);
  }
  add_extras(*original, *values, *tensors);

  QuantisedModel result{tensors, Json::object()};
  const Path path = checkpoint.hf_folder / kConfigFile;
  const Json config = parse_json_object(read_text(path), path.string());
  if (config.contains(kConfigKey)) result.config_entries[kConfigKey] = config[kConfigKey];
  for (const auto& place : dtype_places(config)) {
    if (!options.dtype) result.config_entries[place] = config[place];
  }
  for (const char* key : {"ignore", "ignored_layers", "modules_to_not_convert"}) {
    const Json& skipped = member(member(config, kConfigKey), key);
    if (!new_head.empty() && skipped.is_array() && std::count(skipped.begin(), skipped.end(), new_head) == 0)
      result.config_entries[kConfigKey][key].push_back(new_head);
  }
  if (const Path file = checkpoint.hf_folder / kModelOptFile; std::filesystem::exists(file))
    result.side_files.push_back({kModelOptFile, read_text(file)});
  return result;
}

}  // namespace

bool has_transposed_weights(const Description& description) {
  const std::deque<Piece>& pieces = description.mapping->pieces;
  return std::any_of(pieces.begin(), pieces.end(), [&](const Piece& piece) {
    return is_quantisable(piece, description.traits[piece.views[kMegatron].tensor]) && is_transposed(piece);
  });
}

std::optional<Model> unfused_for_format(const Model& model, const ConversionOptions& options) {
  if (options.quantise.empty() || options.quantise == kSourceFormat) return std::nullopt;
  const Forms& forms = model.description.forms;
  if (forms.contains(kTransposedExperts)) {
    fail("a {} model cannot be quantised: transformers 5.17 drops the scales of its fused experts, and loads no others",
         model.architecture->model_type);
  }
  if (output_format(options.quantise, false).loader != Loader::compressed_tensors) return std::nullopt;
  const FormChooser apart = form_chooser({.fused_experts = false}, nullptr, forms);
  const auto stays = [&](const auto& form) { return apart(form.first, "", false) == form.second; };
  if (std::all_of(forms.begin(), forms.end(), stays)) return std::nullopt;
  if (member(options.recorded, "expert_layout") == "fused")
    throw UsageError(fmt::format("{} has no form for fused experts. Leave out --expert-layout.", options.quantise));
  log::info("{} has no form for fused experts, so each gets tensors of its own", options.quantise);
  Model unfused = model;
  unfused.description = model.architecture->describe(model.settings, apart);
  unfused.parameters_as_stored.reset();
  return unfused;
}

QuantisedModel quantise(const Model& model, const std::shared_ptr<const Source>& values,
                        const ConversionOptions& options) {
  if (model.decoded ? options.recorded.contains("adapter") : options.quantise == kSourceFormat) {
    log::warning(
        "the original weights lie exactly on codes, so any change to them that is under half a code's step is rounded "
        "away. "
        "To keep a small fine-tune whole, leave out --quantize.");
  }
  const bool tall = !model.checkpoint.is_megatron && !model.decoded;
  return (options.quantise == kSourceFormat ? restore : encode_anew)(model, values, tall, options);
}

}  // namespace mbridge::quantised
