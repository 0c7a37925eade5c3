#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

// Models on the Hugging Face hub, through the cache that huggingface_hub also uses. See docs/hub.md.
namespace mbridge::hub {

// "owner/name" or "name", by the hub's rules. It says nothing of whether the model exists.
bool is_model_id(std::string_view text);

struct Request {
  std::string id;
  std::string revision;  // a branch, tag or commit; empty for main
  bool weights = true;   // false: only the config, the tokenizer and the other side files
  // Bytes of the files that the cache lacks. Called from several threads, one at a time; never if nothing is lacking.
  std::function<void(uint64_t done, uint64_t total)> progress;
};

struct Snapshot {
  std::filesystem::path folder;  // in the cache, its files are symbolic links that lead out of it
  std::string commit;
};

// Finds the model in the cache, and first downloads what is missing there.
Snapshot resolve(const Request& request);

// For a dry run: downloads no weights. Unless the cache has them, the result is `scratch`, filled with the side files
// and with sparse safetensors files that have the real header and size. The caller removes `scratch`.
Snapshot resolve_headers(const Request& request, const std::filesystem::path& scratch);

}  // namespace mbridge::hub
