#include "core/train/data/tokenizer_files.hpp"

#include <algorithm>
#include <array>

#include "core/base/module.hpp"
#include "core/io/crc.hpp"
#include "core/train/data/cache.hpp"

namespace mbridge::train {
namespace {

// Without one of these, transformers may make an empty tokenizer from config.json alone.
constexpr std::array kVocabularies{"tokenizer.json", "tokenizer.model", "vocab.json",
                                   "vocab.txt",      "spiece.model",    "tekken.json"};

// config.json picks the tokenizer's class, and generation_config.json names the end markers.
bool shapes_tokens(const std::string& name) {
  constexpr std::array kParts{"token", "vocab", "merges", "template", "config.json", ".model", "tekken"};
  return std::ranges::any_of(kParts, [&](const char* part) { return name.find(part) != std::string::npos; });
}

std::string listing(const Path& folder, bool (*wanted)(const std::string&)) {
  std::string text;
  if (!is_directory(folder)) return text;
  for (const std::string& name : list_folder(folder)) {
    if (wanted(name) && is_regular_file(folder / name)) text += name + scan_file(folder / name, 1).fingerprint;
  }
  return text;
}

}  // namespace

bool holds_tokenizer(const Path& folder) {
  return !folder.empty() && std::ranges::any_of(kVocabularies, [&](const char* name) { return exists(folder / name); });
}

Path tokenizer_scripts() { return installed_plugin_folder().parent_path() / "tokenizer"; }

std::string fingerprint_of(const TokenizerFiles& files) {
  const auto any = [](const std::string&) { return true; };
  return fingerprint(listing(files.folder, shapes_tokens) + listing(files.folder / "additional_chat_templates", any) +
                     listing(tokenizer_scripts(), any) +
                     (files.chat_template.empty() ? "" : scan_file(files.chat_template, 1).fingerprint));
}

}  // namespace mbridge::train
