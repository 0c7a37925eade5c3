#include "apps/mbridge/running.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/classifier.hpp"
#include "core/train/data/tokenizer.hpp"
#include "core/train/generation.hpp"

namespace mbridge::app {
namespace {

struct Flags : RunningFlags {
  std::string prompt, system, tokenizer;
  bool raw = false;
  int64_t seed = 0;
  train::Sampling sampling;
};

// Prints text once it is final. A token's text can depend on its neighbour, and may be only part of a character.
class Printer {
 public:
  explicit Printer(train::Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  void print_new(std::span<const int32_t> tokens, bool is_end) {
    const std::string known = tokenizer_.decode(tokens.subspan(context_, printed_ - context_), /*skip_special=*/true);
    const std::string text = tokenizer_.decode(tokens.subspan(context_), /*skip_special=*/true);
    if (text.size() <= known.size() || (text.ends_with("\uFFFD") && !is_end)) return;
    print_result(text.substr(known.size()));
    context_ = std::exchange(printed_, tokens.size());
  }

 private:
  train::Tokenizer& tokenizer_;
  size_t context_ = 0, printed_ = 0;
};

std::vector<int32_t> encode(const Flags& flags, train::Tokenizer& tokenizer) {
  if (flags.raw || !tokenizer.has_chat_template()) {
    if (!flags.system.empty()) throw UsageError("--system needs a chat template");
    return tokenizer.encode(flags.prompt);
  }
  Json messages = Json::array();
  if (!flags.system.empty()) messages.push_back({{"role", "system"}, {"content", flags.system}});
  messages.push_back({{"role", "user"}, {"content", flags.prompt}});
  return tokenizer.encode_chat(messages);
}

int run(Flags& flags) {
  const Registry registry(flags.common.plugin_paths);
  const Model model = flags.open(registry);
  require_language_model(model, "generate");
  const Path folder = flags.tokenizer.empty() ? flags.tokenizer_folder
                                              : locate({.name = flags.tokenizer, .need = Need::side_files}).folder;
  if (folder.empty()) fail("{} carries no tokenizer. Name one with --tokenizer.", flags.name);
  train::Tokenizer tokenizer(folder);
  const std::unique_ptr<Backend> backend = flags.backend();
  const std::vector<int32_t> prompt = encode(flags, tokenizer), ends = tokenizer.stop_tokens();

  train::Sampling sampling = flags.sampling;
  sampling.seed = flags.seed;
  std::vector<int32_t> tokens;
  Printer printer(tokenizer);
  std::chrono::steady_clock::time_point first;
  train::generate(model, flags.dtype(model), *backend, prompt, sampling, [&](int32_t token) {
    if (tokens.empty()) first = std::chrono::steady_clock::now();
    tokens.push_back(token);
    if (!flags.common.json) printer.print_new(tokens, /*is_end=*/false);
    return std::find(ends.begin(), ends.end(), token) == ends.end();
  });
  const double rate = static_cast<double>(tokens.size() - 1) /
                      std::chrono::duration<double>(std::chrono::steady_clock::now() - first).count();
  if (flags.common.json) {
    print_result(dump_json({{"prompt_ids", prompt},
                            {"ids", tokens},
                            {"text", tokenizer.decode(tokens, /*skip_special=*/true)},
                            {"tokens_per_s", rate}}));
    return 0;
  }
  printer.print_new(tokens, /*is_end=*/true);
  print_result("\n");
  if (!flags.common.no_progress) log::info("{} tokens, {:.1f} a second", tokens.size(), rate);
  return 0;
}

}  // namespace

void add_generate(Command& program) {
  const auto flags = std::make_shared<Flags>();
  Command command = program.add("generate", "Continue a prompt, for a quick look at a model");
  command
      .required("--prompt", flags->prompt, "The user's message, if the model has a chat template; otherwise the text")
      .option("--system", flags->system, "A system message before it")
      .flag("--raw", flags->raw, "Continue the prompt as it is, without the chat template")
      .option("--tokenizer", flags->tokenizer, "A folder or hub id whose tokenizer replaces the model's")
      .number("--max-new-tokens", flags->sampling.most_tokens, 1, 1 << 20, "Default: 128")
      .real("--temperature", flags->sampling.temperature, 0, 100, "Default: 0, which takes the likeliest token")
      .real("--top-p", flags->sampling.top_p, 0, 1, "Draw from the likeliest tokens that make up this share")
      .number("--top-k", flags->sampling.top_k, 0, INT32_MAX, "Draw from this many")
      .number("--seed", flags->seed, 0, INT64_MAX, "Of the draws")
      .examples("  mbridge generate --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt 'What is a tensor?'");
  flags->add_to(command);
  command.run([flags] { return run(*flags); });
}

}  // namespace mbridge::app
