#include "apps/mbridge/job.hpp"
#include "core/base/text.hpp"
#include "core/bridge/inspection.hpp"
#include "core/bridge/training_arguments.hpp"

namespace mbridge::app {
namespace {

struct Flags {
  std::string path;
  bool list_tensors = false;
  bool print_arguments = false;
  CommonFlags common;
  ModelFlags model;
};

std::string plain(const std::string& key, const Json& value) {
  if (value.is_string()) return value;
  if (value.is_number() && (key.ends_with("bytes") || key == "dtypes")) return format_bytes(value);
  if (!value.is_object()) return show(value);
  std::vector<std::string> parts;
  for (const auto& [name, each] : value.items()) {
    if (name != "hf_layout" && !each.empty())
      parts.push_back(name + (each.is_object() ? " (" + plain(key, each) + ")" : " " + plain(key, each)));
  }
  return list_some(parts, parts.size());
}

std::string to_text(const Json& report) {
  std::string text;
  for (const std::string key : {"path", "revision", "format", "iteration", "adapter", "model_type", "architecture",
                                "plugin", "sizes", "parameters", "tensors", "bytes", "dtypes", "quantised_weights",
                                "optimizer_bytes", "saved_layout", "provenance", "problem"}) {
    if (!member(report, key).is_null()) text += fmt::format("{:<16} {}\n", key, plain(key, report[key]));
  }
  for (const Json& tensor : member(report, "tensor_list")) {
    text += fmt::format("{} {} {}\n", plain("", tensor["name"]), plain("", tensor["dtype"]), show(tensor["shape"]));
  }
  return text;
}

int run(const Flags& flags) {
  const Registry registry(flags.common.plugin_paths);
  Location location = flags.common.location(flags.path, Need::headers);
  if (!flags.print_arguments) location.wanted = Wanted::either;
  const Checkpoint checkpoint = open_checkpoint(location);
  if (flags.print_arguments) {
    const bool is_run = checkpoint.is_megatron && checkpoint.folder != flags.path;
    const auto words = training_arguments(open_model(checkpoint, flags.model.options(), registry), std::nullopt,
                                          is_run ? flags.path : "");
    print_result(flags.common.json ? dump_json({{"megatron_args", words}}) : shell_words(words));
    return 0;
  }
  const Json report = inspect(checkpoint, flags.model.options(), registry, flags.list_tensors);
  print_result(flags.common.json ? dump_json(report) : printable(to_text(report)));
  return 0;
}

}  // namespace

void add_inspect(Command& program) {
  const auto flags = std::make_shared<Flags>();
  Command command = program.add("inspect", "Describe a checkpoint from its headers");
  command.required("path", flags->path, "A Hugging Face folder, a hub id, a Megatron checkpoint or an adapter")
      .flag("--tensors", flags->list_tensors, "List every stored tensor")
      .flag("--megatron-args", flags->print_arguments, "Print only the Megatron-LM arguments that train the model")
      .examples("  mbridge inspect run --iteration 5000");
  flags->model.add_to(command);
  flags->common.add_to(command);
  command.run([flags] { return run(*flags); });
}

}  // namespace mbridge::app
