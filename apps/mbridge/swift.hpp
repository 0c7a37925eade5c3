#pragma once

#include "apps/mbridge/command.hpp"

namespace mbridge::app {

// ms-swift's flags have a grammar of their own, so they are taken off the command line before it is parsed.
std::vector<std::string> take_swift_words(int& argc, char** argv);

void add_swift(Command& program, std::vector<std::string> words);

}  // namespace mbridge::app
