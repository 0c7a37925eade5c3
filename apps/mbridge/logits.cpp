#include "apps/mbridge/running.hpp"
#include "core/train/token_files.hpp"

namespace mbridge::app {
namespace {

struct Flags : RunningFlags {
  std::string tokens;
  std::string output;
  bool overwrite = false;
};

// Logits can be computed again, so only a file that holds something else is protected.
void require_replaceable(const Flags& flags) {
  if (!std::filesystem::exists(flags.output)) return;
  if (std::filesystem::is_directory(flags.output)) fail("{} is a folder. Name a file.", flags.output);
  if (!flags.overwrite && !train::holds_only_logits(flags.output))
    fail("{} exists, and holds other things than logits. Choose another file, or pass --overwrite.", flags.output);
}

int run(Flags& flags) {
  const graph::Batch batch = train::read_token_file(flags.tokens);
  require_replaceable(flags);
  const Registry registry(flags.common.plugin_paths);
  const Model model = flags.open(registry);
  train::require_known_padding(model, flags.tokens);
  train::write_logits(model, flags.dtype(model), *flags.backend(), batch, flags.output);
  const Json shape = train::shape_of_logits(model, batch);
  print_result(
      flags.common.json
          ? dump_json({{"output", flags.output}, {"shape", shape}, {"computed_in", name_of(flags.dtype(model))}})
          : fmt::format("logits {}, computed in {}, are in {}\n", shape.dump(), name_of(flags.dtype(model)),
                        flags.output));
  return 0;
}

}  // namespace

void add_logits(Command& program) {
  const auto flags = std::make_shared<Flags>();
  Command command = program.add("logits", "Compute a model's logits, reading each weight as it is needed");
  command
      .required("--tokens", flags->tokens,
                "A safetensors file with input_ids [batch, seq], and any pixel_values and image_grid_thw")
      .required("--output", flags->output, "The safetensors file to write, with fp32 logits [batch, seq, vocab]")
      .flag("--overwrite", flags->overwrite, "Replace that file, whatever it holds")
      .examples("  mbridge logits --model run --torch-dtype float32 --tokens in.safetensors --output out.safetensors");
  flags->add_to(command);
  command.run([flags] { return run(*flags); });
}

}  // namespace mbridge::app
