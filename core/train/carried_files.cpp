#include "core/train/carried_files.hpp"

#include "core/bridge/tokenizer.hpp"
#include "core/train/data/dataset.hpp"

namespace mbridge::train {
namespace {

constexpr const char* kGenerationFile = "generation_config.json";

void hold_in_memory(std::vector<SideFile>& files) {
  for (SideFile& file : files) {
    if (!file.copied_from.empty()) file = {file.name, InputFile(file.copied_from).read_string(0, file.size())};
  }
}

// transformers stops only at the ids that this file names, and the model's own may mean other tokens now.
void take_token_ids(Model& model, const Path& tokenizer) {
  Json settings = Json::object();
  for (const Path& folder : {model.checkpoint.hf_folder, tokenizer}) {
    const Path path = folder / kGenerationFile;
    if (folder == tokenizer) settings.update(read_tokenizer(model.side_files).token_ids);
    if (!folder.empty() && std::filesystem::exists(path))
      settings.update(parse_json_object(read_text(path), path.string()));
  }
  std::erase_if(model.side_files, [](const SideFile& file) { return file.name == kGenerationFile; });
  model.side_files.push_back({kGenerationFile, dump_json(settings)});
}

}  // namespace

Path tokenizer_folder_of(const Model& base, const Checkpoint* adapter) {
  const Path own = adapter == nullptr ? Path() : adapter->is_megatron ? adapter->hf_folder : adapter->folder;
  return !own.empty() && std::filesystem::exists(own / "tokenizer.json") ? own : base.checkpoint.hf_folder;
}

void prepare_side_files(Model& model, const Path& tokenizer, const Recipe::Dataset& keys) {
  std::vector<SideFile>& files = model.side_files;
  if (const Path used = tokenizer_folder(keys, {.tokenizer_folder = tokenizer}); used != model.checkpoint.hf_folder) {
    std::erase_if(files, [](const SideFile& file) { return is_tokenizer_file(file.name); });
    for (SideFile& file : find_side_files(used, is_tokenizer_file)) files.push_back(std::move(file));
    if (!keys.tokenizer.empty()) take_token_ids(model, used);
  }
  if (!keys.chat_template.empty()) {
    std::erase_if(files, [](const SideFile& file) { return file.name.starts_with("chat_template."); });
    files.push_back({"chat_template.jinja", read_text(keys.chat_template)});
  }
  hold_in_memory(files);
}

}  // namespace mbridge::train
