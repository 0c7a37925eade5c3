#pragma once

#include <optional>

#include "core/base/json.hpp"
#include "core/bridge/side_files.hpp"

namespace mbridge {

// What a model's config needs to know of a tokenizer.
struct TokenizerFacts {
  std::optional<int64_t> size;       // one more than its highest id; unknown without tokenizer.json or vocab.json
  Json token_ids = Json::object();   // bos_token_id, eos_token_id and pad_token_id, where it has them
  std::vector<std::string> missing;  // of the tokens that were sought
};

TokenizerFacts read_tokenizer(const std::vector<SideFile>& files, const std::vector<std::string>& sought = {});

}  // namespace mbridge
