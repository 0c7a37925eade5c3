#pragma once

#include <string>
#include <vector>

namespace mbridge::app {

// What may be typed after a command's name.
struct Vocabulary {
  struct Option {
    std::string name;
    bool takes_value = false;
    std::vector<std::string> choices;
  };

  std::string name;
  std::vector<Option> options;
  std::vector<Vocabulary> commands;
};

// A line for each thing that the last of `words` may become, with a space at its end unless a value follows.
// With no line, the shell offers files. completion.bash asks for this as `mbridge __complete WORDS...`.
std::string completions(Vocabulary program, std::vector<std::string> words);

}  // namespace mbridge::app
