#pragma once

#include <memory>

#include "core/formats/stored_source.hpp"
#include "core/io/file_image.hpp"

// The weights of a Hugging Face folder: one file, or shards and their index.
namespace mbridge {

struct HfWeights {
  std::shared_ptr<StoredSource> source;  // null if the folder has no weights
  std::string format;
};

// Looks where transformers does, in its order.
HfWeights open_hf_weights(const Path& folder);

struct HfShards {
  FileImages images;
  // Unless there is a single file. With hundreds of thousands of names it is too large to hold while writing.
  uint64_t index_size = 0;
  std::function<std::string()> make_index;
};

constexpr const char* kSafetensorsIndex = "model.safetensors.index.json";

// A tensor larger than the limit gets a shard of its own.
HfShards plan_hf_shards(const Source& source, uint64_t max_shard_bytes);

}  // namespace mbridge
