#include "core/bridge/side_files.hpp"

#include <algorithm>
#include <set>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"

namespace mbridge {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view kTemplateFolder = "additional_chat_templates";
constexpr uint64_t kLargestSideFile = uint64_t{1} << 30;

bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> prefixes) {
  return std::any_of(prefixes.begin(), prefixes.end(),
                     [&](std::string_view prefix) { return name.starts_with(prefix); });
}

bool holds_weights(const Path& name) {
  constexpr std::array kExtensions{".safetensors", ".bin",     ".pt",   ".pth",       ".ckpt",   ".gguf",
                                   ".h5",          ".msgpack", ".onnx", ".onnx_data", ".distcp", ".nemo"};
  return name.string().ends_with(".index.json") ||
         std::find(kExtensions.begin(), kExtensions.end(), name.extension()) != kExtensions.end();
}

// The hub's cache, git-annex and hand-made folders of links are all common, and none of them leads anywhere private.
bool is_harmless_link(const Path& folder, const std::string& name) {
  const Path target = fs::canonical(folder / name);
  const bool in_hub_cache =
      target.string().find("/blobs/") != std::string::npos && target.filename().string().size() >= 40;
  const bool model_file =
      is_tokenizer_file(name) ||
      starts_with_any(name, {"generation_config", "modeling_", "configuration_", "README", "LICENSE", "NOTICE",
                             "USE_POLICY", "preprocessor_config", "processor_config", "video_preprocessor_config"});
  return lies_under(target, folder) || in_hub_cache || (model_file && target.filename() == Path(name).filename());
}

}  // namespace

void SideFile::write(const Path& folder) const {
  if (!copied_from.empty()) return copy_content(copied_from, folder / name);
  make ? write_file(folder / name, make()) : write_file(folder / name, content);
}

bool is_tokenizer_file(const std::string& name) {
  return starts_with_any(name,
                         {"tokenizer", "tokenization_", "vocab.", "merges.", "special_tokens_map.", "added_tokens.",
                          "chat_template", "tiktoken.", "tekken.", "spiece.", kTemplateFolder}) ||
         name.ends_with(".tiktoken");
}

SideFile copy_of(const Path& folder, const std::string& name) {
  const InputFile file(folder / name);
  if (!is_harmless_link(folder, name)) {
    fail("{} is a link to {}, outside the model's folder. Replace it with the file itself, or remove it.", file.name(),
         fs::canonical(folder / name).string());
  }
  if (file.size() > kLargestSideFile)
    fail("{} is past the limit of {} for a side file. Move it away.", file.name(), format_bytes(kLargestSideFile));
  return {.name = name, .copied_from = folder / name};
}

void report_left_behind(const Path& folder, const FileSet& used) {
  std::set<Path> used_paths;
  for (uint32_t file = 0; file < used.count(); ++file) used_paths.insert(used.path(file));
  std::vector<std::string> names;
  for (const std::string& name : list_folder(folder)) {
    if (name.starts_with('.') || name.ends_with(".index.json") || name == kTemplateFolder || name == "__pycache__")
      continue;
    if ((holds_weights(name) && !used_paths.contains(folder / name)) || fs::is_directory(folder / name))
      names.push_back(name);
  }
  if (!names.empty())
    log::warning("left behind, as transformers would not load them from {}: {}", folder.string(), list_some(names));
}

std::vector<SideFile> find_side_files(const Path& folder, bool (*wanted)(const std::string& name)) {
  std::vector<SideFile> files;
  for (const std::string& name : list_folder(folder)) {
    if (name.starts_with('.') || name == kConfigFile || name == kProvenanceFile || holds_weights(name)) continue;
    if (wanted != nullptr && !wanted(name)) continue;
    if (!fs::exists(folder / name) && !is_tokenizer_file(name)) {
      log::warning("{} is a link to nothing, and is left out", (folder / name).string());
    } else if (!fs::is_directory(folder / name)) {
      files.push_back(copy_of(folder, name));
    } else if (name == kTemplateFolder) {
      for (const std::string& each : list_folder(folder / name))
        files.push_back(copy_of(folder, (Path(name) / each).string()));
    }
  }
  return files;
}

}  // namespace mbridge
