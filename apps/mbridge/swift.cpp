#include "apps/mbridge/swift.hpp"

#include <algorithm>

#include "apps/mbridge/job.hpp"
#include "apps/mbridge/swift_plan.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/parallel/launch.hpp"

namespace mbridge::app {
namespace {

using swift::Words;

void require_one_launch() {
  const bool under_torchrun = environment("RANK") && environment("WORLD_SIZE").value_or("1") != "1";
  if (environment("NNODES").value_or("1") == "1" && launched_ranks() == 1 &&
      (!under_torchrun || environment("MBRIDGE_ALONE")))
    return;
  swift::refuse(
      "`mbridge swift` starts its own ranks, on one machine, so NNODES must be 1 and it takes no launcher. For more "
      "machines, give mpirun or srun the command that --print-native prints.");
}

void log_idle_variables() {
  Words names;
  for (const char* name : {"VIDEO_MAX_TOKEN_NUM", "VIDEO_MIN_TOKEN_NUM", "VIDEO_MAX_PIXELS", "VIDEO_MIN_PIXELS",
                           "VIDEO_TOTAL_PIXELS", "FPS", "FPS_MAX_FRAMES", "FPS_MIN_FRAMES"}) {
    if (environment(name)) names.emplace_back(name);
  }
  if (!names.empty()) log::info("no effect, as rows with videos are refused: {}", list_some(names));
}

int carry_out(const swift::Plan& plan) {
  plan.before();
  int status = 0;
  for (const Words& step : plan.steps) {
    if (status == 0) status = swift::was_asked_to_stop() ? 1 : swift::run_step(step);
  }
  if (!plan.scratch.empty() && plan.steps.size() > 1) std::filesystem::remove_all(plan.scratch);
  return status != 0 ? status : plan.after();
}

int run(Words words) {
  if (std::erase(words, "--verbose") + std::erase(words, "-v") > 0) log::set_threshold(log::Level::debug);
  const bool only_prints = std::erase(words, "--print-native") > 0;
  if (words.empty() || std::ranges::count(Words{"export", "sft", "pt", "rlhf"}, words[0]) == 0)
    swift::refuse("`mbridge swift` is followed by export, sft, pt or rlhf");
  swift::Flags flags(words[0], {words.begin() + 1, words.end()});
  if (!only_prints) require_one_launch();
  log_idle_variables();
  const swift::Plan plan = flags.command == "export" ? swift::plan_export(flags) : swift::plan_training(flags);
  if (!only_prints) return carry_out(plan);
  for (const auto& commands : {plan.steps, plan.shown_after}) {
    for (const Words& command : commands) print_result(swift::command_line(command) + "\n");
  }
  return 0;
}

}  // namespace

std::vector<std::string> take_swift_words(int& argc, char** argv) {
  if (argc < 3 || std::string_view(argv[1]) != "swift") return {};
  Words words(argv + 2, argv + argc);
  const auto help = std::ranges::find_if(words, [](const auto& word) { return word == "--help" || word == "-h"; });
  argc = 2;
  if (help != words.end()) argv[argc++] = argv[2 + (help - words.begin())];
  return words;
}

void add_swift(Command& program, std::vector<std::string> words) {
  program.add("swift", "Run a command line of ms-swift's `megatron`: export, sft, pt or rlhf")
      .examples(
          "  mbridge swift export --model Qwen/Qwen3-0.6B --to_mcore true\n"
          "  NPROC_PER_NODE=2 mbridge swift sft --model Qwen/Qwen3-0.6B --tuner_type lora --dataset chats.jsonl#500\n"
          "  mbridge swift sft --model Qwen/Qwen3-0.6B --dataset chats.jsonl --print-native\n\n"
          "--print-native prints the equivalent mbridge commands, and runs none.\n\n"
          "The flags that are taken, with ms-swift's [defaults]. Any other is refused.\n" +
          swift::describe_flags())
      .run([words = std::move(words)] { return run(words); });
}

}  // namespace mbridge::app
