#include "apps/mbridge/merge_lora.hpp"
#include "core/base/interrupt.hpp"
#include "core/base/text.hpp"
#include "core/bridge/classifier.hpp"
#include "core/train/servers/servers.hpp"

namespace mbridge::app {
namespace {

struct Flags : ConversionFlags {
  servers::ServerOptions servers;
  std::string folder;
  std::string adapter;
  bool merges = false;
  AdapterFlags adapter_flags;
};

servers::ServerOptions server_options(const Flags& flags) {
  if (flags.merges && flags.adapter.empty()) throw UsageError("--merge-lora needs --adapter");
  if (flags.servers.adapter_name != servers::ServerOptions().adapter_name && (flags.adapter.empty() || flags.merges))
    throw UsageError("--adapter-name is for an --adapter that is sent alone");
  if (flags.output.verify) throw UsageError("--test-convert-precision cannot read weights back from a server");
  servers::ServerOptions options = flags.servers;
  options.folder = flags.folder;
  options.stream.content = flags.adapter.empty() || flags.merges ? live::Content::merged : live::Content::adapter;
  options.stream.dtype = flags.options().dtype;
  options.stream.quantise = flags.quantise;
  options.stream.threads = flags.options().output.threads;
  return options;
}

std::string summary(const Json& report) {
  std::vector<std::string> urls;
  for (const Json& server : report["servers"]) urls.push_back(server["url"]);
  const auto text = [&](const char* key) { return report[key].get<std::string>(); };
  std::string line =
      fmt::format("{}sync {} -> {}{}: {} tensors, {}, by the route {}", report["dry_run"] ? "would " : "",
                  text("source"), list_some(urls), report.contains("adapter_name") ? " as " + text("adapter_name") : "",
                  report["tensors"].get<size_t>(), format_bytes(report["bytes"]), text("route"));
  if (report.contains("seconds")) line += ", in " + format_seconds(report["seconds"]);
  if (report.contains("folder")) line += ", through " + text("folder");
  if (report.contains("kept_folder"))
    line += fmt::format("\n  {} stays for the server to read, until a later sync replaces it", text("kept_folder"));
  return printable(line + "\n");
}

int run(const Flags& flags) {
  Team alone;
  servers::Servers servers(server_options(flags), alone);
  const Registry registry(flags.common.plugin_paths);
  const ModelOptions model_options = flags.model.options();
  const auto open_whole = [&] {
    Checkpoint checkpoint = open_checkpoint(flags.common.location(flags.source, flags.output.need()));
    if (is_adapter(checkpoint)) fail("{} is an adapter. Give it as --adapter, and its base as --model.", flags.source);
    Model whole = open_model(std::move(checkpoint), model_options, registry);
    require_divisible(whole, flags.sizes);
    return whole;
  };
  const Model model = flags.adapter.empty() ? open_whole() : open_base(flags.source, flags, model_options, registry);
  require_language_model(model, "sync");
  std::shared_ptr<const Adapter> adapter;
  if (!flags.adapter.empty()) {
    adapter = open_adapter(open_adapter_checkpoint(flags.adapter, flags.common), model,
                           flags.adapter_flags.options(model_options, flags.options().output));
  }

  const InterruptScope interruptible;
  const auto make = [&](const live::StreamOptions& options) {
    return live::stream_checkpoint(model, adapter, options);
  };
  Json report = flags.output.dry_run ? servers.rehearse(make) : servers.sync(make);
  report.update({{"command", "sync"},
                 {"source", flags.adapter.empty() ? flags.source : flags.adapter},
                 {"dry_run", flags.output.dry_run}});
  print_result(flags.common.json ? dump_json(report) : summary(report));
  return 0;
}

}  // namespace

void add_sync(Command& program) {
  const auto flags = std::make_shared<Flags>();
  servers::ServerOptions& servers = flags->servers;
  Command command = program.add("sync", "Send a model or an adapter to running vLLM or SGLang servers");
  command.required("--model", flags->source, "A Hugging Face folder, a hub id or a Megatron checkpoint")
      .option("--server", servers.urls,
              fmt::format("Its URL; required, and may be repeated. An API key comes from {}", servers::kKeyVariable))
      .option("--adapter", flags->adapter, "Send this adapter of the model, PEFT's or Megatron's, alone")
      .option("--adapter-name", servers.adapter_name, "Under which the server offers it (default mbridge)")
      .flag("--merge-lora", flags->merges, "Send the whole model, with the adapter merged in")
      .choice("--quantize", flags->quantise, {"fp8"}, "Quantise on the way, for a server that runs this format")
      .choice("--route", servers.route, {"auto", "nccl", "folder"}, "Default: nccl if the servers were started for it")
      .option("--folder", flags->folder, "One that the servers see under the same path (default: a temporary one)")
      .bytes("--bucket-size", servers.stream.bucket_bytes, "How much is read at a time (default 256MiB)")
      .real("--timeout", servers.timeout_seconds, 0.001, 1e6,
            "Seconds that a server may take over a request (default 300)")
      .number("--retries", servers.retries, 0, 100, "How often a failed sync is redone (default 2)")
      .examples(
          "  mbridge sync --model run --server http://localhost:8000\n"
          "  mbridge sync --model Qwen/Qwen3-0.6B --adapter run --server http://localhost:8000");
  flags->adapter_flags.add_to(command);
  flags->add_all_but_quantise(command);
  // One process fills the link, so a launcher's other ranks have nothing to do.
  command.run([flags] { return run_as_team([&](Team& team) { return team.leads() ? run(*flags) : 0; }); });
}

}  // namespace mbridge::app
