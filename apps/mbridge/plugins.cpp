#include "apps/mbridge/job.hpp"
#include "apps/mbridge/plugins_authoring.hpp"
#include "core/base/text.hpp"

namespace mbridge::app {
namespace {

Json to_json(const Registry& registry) {
  Json json = {{"plugins", Json::array()}, {"problems", Json::array()}};
  for (const Registry::Plugin& plugin : registry.plugins()) {
    Json& entry =
        json["plugins"].emplace_back(Json{{"name", plugin.name}, {"version", plugin.version}, {"file", plugin.file}});
    for (const Architecture& architecture : plugin.architectures) {
      Json targets = Json::object();
      for (const Architecture::LoraTarget& target : architecture.lora_targets)
        targets[target.megatron_module] = target.hf_modules;
      entry["architectures"].push_back(
          {{"model_type", architecture.model_type}, {"hf_class", architecture.hf_class}, {"lora_targets", targets}});
    }
  }
  for (const Registry::Problem& problem : registry.problems())
    json["problems"].push_back({{"file", problem.file}, {"message", problem.message}});
  return json;
}

std::string to_text(const Registry& registry) {
  std::string text;
  for (const Registry::Plugin& plugin : registry.plugins()) {
    text += fmt::format("{} {} ({})\n", plugin.name, plugin.version, plugin.file);
    for (const Architecture& architecture : plugin.architectures) {
      std::vector<std::string> targets;
      for (const Architecture::LoraTarget& target : architecture.lora_targets)
        targets.push_back(target.megatron_module);
      text += fmt::format("  {} ({}); LoRA targets: {}\n", architecture.model_type, architecture.hf_class,
                          list_some(targets, targets.size()));
    }
  }
  return text;
}

}  // namespace

void add_plugins(Command& program) {
  const auto flags = std::make_shared<PluginsFlags>();
  Command command = program.add("plugins", "List the plugins and their architectures, or start or check one");
  add_authoring(command, flags);
  command.flag("--json", flags->json, "Print the result as JSON")
      .option("--plugin-path", flags->paths, "A plugin or a folder of them; may be repeated")
      .examples("  mbridge plugins --plugin-path build/my_model.so")
      .run([flags] {
        if (flags->is_done) return 0;
        const Registry registry(flags->paths);
        print_result(flags->json ? dump_json(to_json(registry)) : printable(to_text(registry)));
        return 0;
      });
}

}  // namespace mbridge::app
