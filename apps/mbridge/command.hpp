#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace mbridge::app {

// One subcommand's flags. It keeps CLI11, which is slow to compile, inside command.cpp.
// The variables must outlive parsing: keep them in an object that the action shares.
class Command {
 public:
  explicit Command(CLI::App& app) : app_(&app) {}

  Command add(const std::string& name, const std::string& summary);

  // A name without dashes is a positional argument.
  Command& required(const std::string& name, std::string& value, const std::string& help);
  Command& option(const std::string& name, std::string& value, const std::string& help);
  Command& option(const std::string& name, std::vector<std::string>& values, const std::string& help);
  Command& number(const std::string& name, int64_t& value, int64_t least, int64_t most, const std::string& help);
  Command& real(const std::string& name, double& value, double least, double most, const std::string& help);
  Command& words(const std::string& name, std::vector<std::string>& values,
                 const std::string& help);                                            // all positional ones
  Command& bytes(const std::string& name, uint64_t& value, const std::string& help);  // "5GB", "512MiB"
  Command& choice(const std::string& name, std::string& value, const std::vector<std::string>& choices,
                  const std::string& help);
  Command& flag(const std::string& name, bool& value, const std::string& help);
  Command& examples(const std::string& text);

  // The action returns the exit status.
  void run(std::function<int()> action);

 private:
  CLI::App* app_;
};

// Parses the command line, runs the chosen command, and turns errors into exit statuses.
int run_program(int argc, char** argv, const std::function<void(Command&)>& define);

}  // namespace mbridge::app
