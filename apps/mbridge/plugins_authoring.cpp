#include "apps/mbridge/plugins_authoring.hpp"

#include "apps/mbridge/job.hpp"
#include "core/authoring/check.hpp"
#include "core/authoring/new_plugin.hpp"
#include "core/base/text.hpp"

namespace mbridge::app {
namespace {

using authoring::Finding;

struct Flags {
  std::string name, output;
  std::string library, hf_model;
  bool drop_mtp = false;
};

Json to_json(const Finding& finding) {
  Json json = {{"name", finding.name}, {"status", finding.status}, {"detail", finding.detail}};
  for (const Finding& part : finding.parts) json["parts"].push_back(to_json(part));
  return json;
}

std::string to_text(const Finding& finding, const std::string& indent = "") {
  std::string text =
      fmt::format("{:<12}{:<9}{}\n", indent + finding.name, Json(finding.status).get<std::string>(), finding.detail);
  for (const Finding& part : finding.parts) text += to_text(part, "  ");
  return text;
}

void start(const Flags& flags, bool as_json) {
  const std::string folder = flags.output.empty() ? flags.name : flags.output;
  const std::string commands = authoring::start_plugin(flags.name, folder);
  print_result(as_json ? dump_json({{"name", flags.name}, {"folder", folder}})
                       : printable(fmt::format("The plugin is in {}. To build and test it:\n{}", folder, commands)));
}

void check(const Flags& flags, bool as_json) {
  const authoring::CheckRequest request{flags.library, flags.hf_model, flags.drop_mtp};
  Json checks = Json::array();
  std::vector<std::string> failed;
  authoring::check_plugin(request, [&](const Finding& finding) {
    checks.push_back(to_json(finding));
    if (finding.status == authoring::Status::failed) failed.push_back(finding.name);
    if (!as_json) print_result(printable(to_text(finding)));
  });
  const std::string limits = authoring::beyond_the_checks(request);
  if (as_json) print_result(dump_json({{"passed", failed.empty()}, {"checks", checks}, {"not_proven", limits}}));
  if (!failed.empty()) fail("{} fails these checks: {}", flags.library, list_some(failed));
  if (!as_json) print_result("\n" + printable(limits));
}

}  // namespace

void add_authoring(Command& plugins, const std::shared_ptr<PluginsFlags>& shared) {
  const auto flags = std::make_shared<Flags>();
  const auto action = [flags, shared](auto* body) {
    return [flags, shared, body] {
      if (!shared->paths.empty()) throw UsageError("--plugin-path is only for listing plugins");
      shared->is_done = true;
      body(*flags, shared->json);
      return 0;
    };
  };
  plugins.add("new", "Start a plugin project that builds and passes its test")
      .required("name", flags->name, "Of the plugin, and its model_type")
      .option("--output", flags->output, "The folder to create (default: the name)")
      .flag("--json", shared->json, "Print the result as JSON")
      .examples("  mbridge plugins new my_model")
      .run(action(start));
  plugins.add("check", "Test a plugin's ABI, mapping coverage, round trip, gradients and parallel layouts")
      .required("library", flags->library, "The plugin")
      .required("--hf-model", flags->hf_model, "A folder with a small model, or only its config.json")
      .flag("--drop-mtp", flags->drop_mtp, "Leave out the multi-token prediction layers")
      .flag("--json", shared->json, "Print the result as JSON")
      .examples("  mbridge plugins check build/my_model.so --hf-model tiny")
      .run(action(check));
}

}  // namespace mbridge::app
