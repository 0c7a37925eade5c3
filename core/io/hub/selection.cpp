#include "core/io/hub/selection.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "core/io/hub/documents.hpp"
#include "core/io/hub/open_file.hpp"

namespace mbridge::hub {
namespace {

constexpr std::array kWeightEntries{"model.safetensors",         "model.safetensors.index.json",
                                    "pytorch_model.bin",         "pytorch_model.bin.index.json",
                                    "adapter_model.safetensors", "adapter_model.bin"};

// clang-format off
constexpr std::array kEssential{
    "config.json", "*_config.json", "*.py",
    "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken",
    "chat_template.*", "additional_chat_templates/*.jinja"};
// Custom code reads data files under names of its own, so small text formats come along.
constexpr std::array kCompanions{
    "*.json", "*.txt", "*.jinja", "*.spm", "*.codes", "tokenizer.model.*",
    "licen[cs]e*", "notice*", "copying*", "use_policy*"};
constexpr std::array kUnwanted{"*.index.json", "*.index.*.json", "trainer_state.json", "*_results.json", ".*"};
// clang-format on

template <size_t N>
bool matches(const RepoFile& file, const std::array<const char*, N>& patterns) {
  return std::any_of(patterns.begin(), patterns.end(), [&](const char* pattern) {
    return fnmatch(pattern, file.path.c_str(), FNM_PATHNAME | FNM_CASEFOLD) == 0;
  });
}

}  // namespace

RepoFiles side_files(const Listing& listing) {
  RepoFiles files;
  for (const auto& [path, file] : listing) {
    if ((is_essential(file) || matches(file, kCompanions)) && !matches(file, kUnwanted)) files.push_back(file);
  }
  return files;
}

bool has_config(const Listing& listing) {
  return listing.contains("config.json") || listing.contains("adapter_config.json");
}

bool is_essential(const RepoFile& file) { return matches(file, kEssential); }

const RepoFile* weights_entry(const Listing& listing) {
  for (const char* name : kWeightEntries) {
    if (const auto found = listing.find(name); found != listing.end()) return &found->second;
  }
  return nullptr;
}

bool is_index(const RepoFile& file) { return file.path.ends_with(".index.json"); }

std::vector<std::string> weight_names(const RepoFile& entry, const std::filesystem::path& folder) {
  if (!is_index(entry)) return {entry.path};
  const std::filesystem::path index = folder / entry.path;
  const auto names = parse_shard_names(read_text(index, kDocumentLimit), index.string());
  return {names.begin(), names.end()};
}

}  // namespace mbridge::hub
