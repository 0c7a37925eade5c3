#include "apps/mbridge/command.hpp"

#include <CLI/CLI.hpp>

#include <iostream>

#include "apps/mbridge/completion.hpp"
#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/module.hpp"
#include "core/base/text.hpp"

namespace mbridge::app {
namespace {

// CLI11 tells an option's choices only in the name of its type, as in TEXT:{a,b}.
std::vector<std::string> choices_of(const CLI::Option& option) {
  const std::string type = option.get_type_name();
  const size_t open = type.find('{');
  if (open == std::string::npos) return {};
  return split(type.substr(open + 1, type.find('}') - open - 1), ',');
}

Vocabulary vocabulary_of(const CLI::App& app) {
  Vocabulary vocabulary{app.get_name()};
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames())
      vocabulary.options.push_back({"--" + name, option->get_items_expected_max() > 0, choices_of(*option)});
  }
  for (const CLI::App* command : app.get_subcommands({})) vocabulary.commands.push_back(vocabulary_of(*command));
  return vocabulary;
}

}  // namespace

Command Command::add(const std::string& name, const std::string& summary) {
  CLI::App* command = app_->add_subcommand(name, summary);
  command->add_flag_callback(
      "-v,--verbose", [] { log::set_threshold(log::Level::debug); }, "Log more detail");
  return Command(*command);
}

Command& Command::required(const std::string& name, std::string& value, const std::string& help) {
  const auto not_empty = [](const std::string& text) { return text.empty() ? "is empty" : ""; };
  app_->add_option(name, value, help)->required()->check(not_empty);
  return *this;
}

Command& Command::option(const std::string& name, std::string& value, const std::string& help) {
  app_->add_option(name, value, help);
  return *this;
}

Command& Command::option(const std::string& name, std::vector<std::string>& values, const std::string& help) {
  app_->add_option(name, values, help)->allow_extra_args(false);
  return *this;
}

Command& Command::number(const std::string& name, int64_t& value, int64_t least, int64_t most,
                         const std::string& help) {
  // CLI11 alone would read 0000020, as iteration folders spell it, in octal.
  const auto decimal = [](std::string text) {
    while (text.size() > 1 && text.front() == '0') text.erase(0, 1);
    return text;
  };
  app_->add_option(name, value, help)->transform(decimal)->check(CLI::Range(least, most).description(""));
  return *this;
}

Command& Command::real(const std::string& name, double& value, double least, double most, const std::string& help) {
  const auto assign = [&value, name, least, most](double given) {
    if (!(given >= least && given <= most))
      throw UsageError(fmt::format("{} should be from {} to {}", name, least, most));
    value = given;
  };
  app_->add_option_function<double>(name, assign, help);
  return *this;
}

Command& Command::words(const std::string& name, std::vector<std::string>& values, const std::string& help) {
  app_->add_option(name, values, help);
  return *this;
}

Command& Command::bytes(const std::string& name, uint64_t& value, const std::string& help) {
  // CLI11's own size reader takes no fractions, and wraps a negative number around.
  std::map<std::string, double> units{{"b", 1}};
  double power = 1;
  for (const std::string prefix : {"k", "m", "g", "t"}) {
    units[prefix] = units[prefix + "b"] = std::pow(1000, power);
    units[prefix + "ib"] = std::pow(1024, power++);
  }
  const auto assign = [&value](double size) { value = static_cast<uint64_t>(size); };
  app_->add_option_function<double>(name, assign, help)
      ->transform(CLI::AsNumberWithUnit(units).description(""))
      ->check(CLI::Range(1.0, 1e18).description(""))
      ->type_name("SIZE");
  return *this;
}

Command& Command::choice(const std::string& name, std::string& value, const std::vector<std::string>& choices,
                         const std::string& help) {
  app_->add_option(name, value, help)->check(CLI::IsMember(choices));
  return *this;
}

Command& Command::flag(const std::string& name, bool& value, const std::string& help) {
  app_->add_flag(name, value, help);
  return *this;
}

Command& Command::examples(const std::string& text) {
  app_->footer("Examples:\n" + text);
  return *this;
}

void Command::run(std::function<int()> action) {
  app_->callback([action = std::move(action)] {
    if (const int status = action()) throw CLI::RuntimeError(status);
  });
}

int run_program(int argc, char** argv, const std::function<void(Command&)>& define) {
  CLI::App app("Moves large models between Hugging Face and Megatron, and trains them.", "mbridge");
  app.set_version_flag("--version", fmt::format("mbridge {}", version()));
  app.require_subcommand(1);
  Command program(app);
  define(program);
  // Only now, or the commands would inherit them.
  program.examples(
      "  mbridge import --hf-model Qwen/Qwen3-0.6B --megatron-path qwen3\n"
      "  mbridge export --megatron-path qwen3 --hf-path model\n"
      "  mbridge train --help");
  if (argc > 1 && std::string_view(argv[1]) == "__complete") {
    std::cout << completions(vocabulary_of(app), {argv + 2, argv + argc});
    return 0;
  }
  try {
    app.parse(argc, argv);
    return 0;
  } catch (const CLI::RuntimeError& status) {
    return status.get_exit_code();
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    log::write(log::Level::error, error.what());
    return dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
  }
}

}  // namespace mbridge::app
