#include "core/bridge/model.hpp"

#include "core/bridge/comparison.hpp"
#include "core/bridge/offsets.hpp"
#include "core/bridge/reshaping.hpp"
#include "core/bridge/settings.hpp"

namespace mbridge {

namespace {

// A sign is a tensor's name, and perhaps its shape.
bool holds(const Source& files, const std::string& sign) {
  const size_t space = sign.find(" [");
  const std::optional<size_t> found = files.find(sign.substr(0, space));
  return found && (space == std::string::npos || to_string(files.tensor(*found).shape) == sign.substr(space + 1));
}

}  // namespace

FormChooser form_chooser(const ModelOptions& options, const Source* files, const Forms& recorded) {
  return
      [fused = options.fused_experts, files, recorded](const std::string& form, const std::string& sign, bool usual) {
        if (fused && form.starts_with("fused_experts")) return *fused;
        if (files != nullptr) return holds(*files, sign);
        return recorded.contains(form) ? recorded.at(form) : usual;
      };
}

std::shared_ptr<MappedSource> Model::hf_view() const {
  auto view = std::make_shared<MappedSource>(with_offsets(parameters, description, kHf), description.mapping, kHf);
  for (const Description::Copy& copy : description.copies) view->make_copy(copy.tensor, copy.original);
  return view;
}

void Model::require_equal_copies(int threads) const {
  for (const auto& [copy, original] : stored_copies) {
    const Source& stored = *stored_values;
    if (compare_pairs(stored, stored, {{copy, original}}, {.threads = threads}).differences.empty()) continue;
    fail(
        "{} differs from {} in {}, but the config makes them one tensor in Megatron, so one would be lost. Untie "
        "them in the config, or remove the stale one.",
        stored.tensor(copy).name, stored.tensor(original).name, checkpoint.name);
  }
}

void Model::forget_quantisation() {
  hf.erase(quantised::kConfigKey);
  std::erase_if(side_files, [](const SideFile& file) { return file.name == quantised::kModelOptFile; });
}

Model open_model(Checkpoint checkpoint, const ModelOptions& options, const Registry& registry) {
  Model model;
  model.checkpoint = std::move(checkpoint);
  model.reference = options.reference;
  const Checkpoint& donor = options.reference && model.checkpoint.is_megatron ? *options.reference : model.checkpoint;
  // Megatron-Bridge's import leaves a tokenizer here.
  const Path bridge_tokenizer = model.checkpoint.folder / "tokenizer";
  if (!donor.hf_folder.empty()) {
    model.side_files = find_side_files(donor.hf_folder);
  }
  const auto is_tokenizer = [](const SideFile& file) { return is_tokenizer_file(file.name); };
  Path tokenizer = options.tokenizer;
  if (tokenizer.empty() && model.checkpoint.is_megatron &&
      (model.checkpoint.provenance.contains(kNewTokensKey) ||
       std::none_of(model.side_files.begin(), model.side_files.end(), is_tokenizer))) {
    tokenizer = !model.checkpoint.hf_folder.empty() ? model.checkpoint.hf_folder : bridge_tokenizer;
    if (!std::filesystem::is_directory(tokenizer) || !lies_under(tokenizer, model.checkpoint.folder)) tokenizer.clear();
  }
  if (!tokenizer.empty()) {
    std::erase_if(model.side_files, is_tokenizer);
    for (SideFile& file : find_side_files(tokenizer, is_tokenizer_file)) model.side_files.push_back(std::move(file));
    if (!options.tokenizer.empty() && std::none_of(model.side_files.begin(), model.side_files.end(), is_tokenizer)) {
      fail("{} holds no Hugging Face tokenizer files", tokenizer.string());
    }
  }
  (model.checkpoint.is_megatron ? bind_megatron : bind_hf)(model, options, registry);
  model.description.forms.insert(model.forms.begin(), model.forms.end());
  if (options.fused_experts == false && matters(model.settings, "num_moe_experts") &&
      !model.description.forms.contains("fused_experts")) {
    fail("a {} model has only one layout of experts, so they cannot be stored one by one",
         model.architecture->model_type);
  }
  if (!model.checkpoint.is_megatron) report_left_behind(model.checkpoint.folder, model.checkpoint.stored->files());
  return model;
}

}  // namespace mbridge
