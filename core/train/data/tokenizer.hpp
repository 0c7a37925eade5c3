#pragma once

#include <optional>

#include "core/train/data/tokenizer_process.hpp"

namespace mbridge::train {

// A model's own tokenizer and chat template. It loads in the background, and the first call waits for it.
class Tokenizer {
 public:
  explicit Tokenizer(const Path& folder, const Path& chat_template = {}) : process_({folder, chat_template}) {}

  bool has_chat_template();
  std::optional<int32_t> end_of_text();
  std::vector<int32_t> stop_tokens();     // that one, and those of generation_config.json
  std::vector<std::string> vocabulary();  // by id

  std::vector<int32_t> encode(const std::string& text);    // with any start token that the tokenizer adds
  std::vector<int32_t> encode_chat(const Json& messages);  // with the generation prompt

  // Bytes that are not yet a whole character become U+FFFD.
  std::string decode(std::span<const int32_t> ids, bool skip_special);

 private:
  Json fact(const char* name);

  TokenizerProcess process_;
};

}  // namespace mbridge::train
