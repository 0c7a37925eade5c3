#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/io/file_set.hpp"

namespace mbridge {

// A small file that is written beside the weights.
struct SideFile {
  std::string name;  // relative to the output folder
  std::string content;
  Path copied_from;  // in place of the content, unless empty

  // Or content that is made only when it is written, and its size.
  std::function<std::string()> make;
  uint64_t made_size = 0;

  uint64_t size() const { return make ? made_size : copied_from.empty() ? content.size() : stamp_of(copied_from).size; }
  void write(const Path& folder) const;
};

constexpr const char* kConfigFile = "config.json";
constexpr const char* kProvenanceFile = "mbridge.json";

// What travels with a Hugging Face model: tokenizer, templates, generation config, code, licence and the like.
// Not its config, its provenance, or weights in any format.
std::vector<SideFile> find_side_files(const Path& folder, bool (*wanted)(const std::string& name) = nullptr);

// Names the folders, and the weight files that are not among those used, so that none goes missing unnoticed.
void report_left_behind(const Path& folder, const FileSet& used);

// Refuses a link that would carry some unrelated file of the user's into an output.
SideFile copy_of(const Path& folder, const std::string& name);

bool is_tokenizer_file(const std::string& name);

}  // namespace mbridge
