#include "apps/mbridge/completion.hpp"

#include <algorithm>

#include "apps/mbridge/swift_flags.hpp"
#include "core/base/text.hpp"
#include "core/train/recipe.hpp"

namespace mbridge::app {
namespace {

using Words = std::vector<std::string>;

template <class Named>
Named* find_named(std::vector<Named>& all, const std::string& name) {
  const auto found = std::ranges::find(all, name, &Named::name);
  return found == all.end() ? nullptr : &*found;
}

Words values_of(const swift::Flag& flag) {
  if (!flag.only.empty()) return split(flag.only, ' ');
  return flag.type == swift::Type::toggle ? Words{"true", "false"} : Words{};
}

// The parser never sees ms-swift's words, so it does not know them.
void add_swift_jobs(Vocabulary& command) {
  for (const std::string name : {"export", "sft", "pt", "rlhf"}) {
    Vocabulary job{name, command.options};
    job.options.push_back({"--print-native"});
    for (const swift::Flag& flag : swift::flag_table()) {
      if (flag.group == swift::Group::every || (flag.group == swift::Group::exporting) == (name == "export"))
        job.options.push_back({fmt::format("--{}", flag.name), true, values_of(flag)});
    }
    command.commands.push_back(std::move(job));
  }
}

// `previous` is the last whole word, and `is_joined` says that an equals sign follows it.
Words candidates(Vocabulary& command, const std::string& previous, bool is_joined, const std::string& begun) {
  Words all;
  if (const auto* option = find_named(command.options, previous); option != nullptr && option->takes_value) {
    for (const std::string& choice : option->choices) all.push_back(choice + " ");
    return all;
  }
  if (is_joined) return all;
  for (const Vocabulary& each : command.commands) all.push_back(each.name + " ");
  if (begun.starts_with('-')) {
    for (const Vocabulary::Option& option : command.options) all.push_back(option.name + " ");
  } else if (command.name == "train") {
    const Json recipe = train::to_json(train::Recipe{});
    for (const auto& key : recipe.items()) all.push_back(key.key() + "=");
  }
  return all;
}

}  // namespace

std::string completions(Vocabulary program, Words words) {
  add_swift_jobs(*find_named(program.commands, "swift"));
  // Bash makes an equals sign a word of its own.
  if (words.empty() || words.back() == "=") words.emplace_back();
  const std::string begun = words.back();
  words.pop_back();
  const bool is_joined = !words.empty() && words.back() == "=";
  if (is_joined) words.pop_back();

  Vocabulary* command = &program;
  for (const std::string& word : words) {
    if (Vocabulary* inner = find_named(command->commands, word)) command = inner;
  }
  std::string lines;
  for (const std::string& candidate : candidates(*command, words.empty() ? "" : words.back(), is_joined, begun)) {
    if (candidate.starts_with(begun)) lines += candidate + "\n";
  }
  return lines;
}

}  // namespace mbridge::app
