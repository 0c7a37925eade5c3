#pragma once

#include <string>

namespace mbridge::authoring {

// A path as one word of a command that the user may paste.
inline std::string shell_word(const std::string& path) {
  std::string text = path.starts_with('-') ? "./" + path : path;
  if (text.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-+") == text.npos)
    return text;
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return quoted + "'";
}

}  // namespace mbridge::authoring
