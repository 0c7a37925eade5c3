#pragma once

#include "core/io/file.hpp"

namespace mbridge::train {

// What decides the tokens of a text.
struct TokenizerFiles {
  Path folder;
  Path chat_template;  // empty for the folder's own
};

bool holds_tokenizer(const Path& folder);

// The installed Python sources that drive transformers.
Path tokenizer_scripts();

// Of the content of those files and sources.
std::string fingerprint_of(const TokenizerFiles& files);

}  // namespace mbridge::train
