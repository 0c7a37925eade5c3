#include "core/train/servers/fit.hpp"

#include <unistd.h>

#include <algorithm>

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/io/hub/cache.hpp"
#include "core/io/hub/hub.hpp"
#include "core/io/hub/settings.hpp"

namespace mbridge::servers {
namespace {

constexpr std::array kShapingKeys{"model_type",          "num_hidden_layers",   "hidden_size", "intermediate_size",
                                  "num_attention_heads", "num_key_value_heads", "head_dim",    "vocab_size",
                                  "tie_word_embeddings", "rope_theta",          "num_experts", "moe_intermediate_size",
                                  "num_experts_per_tok"};

// Some have several spellings, which differ between models and between releases of transformers.
const Json& setting(const Json& config, std::string_view key) {
  if (!member(config, key).is_null()) return member(config, key);
  if (config.contains("text_config")) return setting(config["text_config"], key);
  if (key != "num_experts") return member(member(config, "rope_parameters"), key);
  return member(config, config.contains("num_local_experts") ? "num_local_experts" : "n_routed_experts");
}

Json config_of(const live::WeightStream& stream) {
  const auto file = std::ranges::find(stream.side_files(), kConfigFile, &SideFile::name);
  if (file == stream.side_files().end()) return Json::object();
  return parse_json_object(file->make                  ? file->make()
                           : file->copied_from.empty() ? file->content
                                                       : read_text(file->copied_from),
                           kConfigFile);
}

// The hub itself is not asked, as what looks like an id may be a folder's name.
Path folder_of(const Server& server) {
  if (!hub::is_model_id(server.origin.string())) return server.origin;
  const hub::Cache cache(absolute(hub::cache_folder()), server.origin);
  const std::optional<std::string> commit = cache.read_ref("main");
  return commit ? cache.snapshot(*commit) : Path();
}

// Null unless the server's own folder can be read here.
Json config_of(const Server& server) {
  const Path file = folder_of(server) / kConfigFile;
  if (!file.is_absolute() || access(file.c_str(), R_OK) != 0) return nullptr;
  return parse_json_object(read_text(file), file.string());
}

std::string format_in(const Json& config) {
  const Json& quantisation = member(config, "quantization_config");
  if (quantisation.is_null()) return "unquantised weights";
  const Json& blocks = member(quantisation, "weight_block_size");
  return fmt::format("weights quantised by {}{}", show(member(quantisation, "quant_method")),
                     blocks.is_null() ? "" : " in blocks of " + show(blocks));
}

}  // namespace

void require_fit(const live::WeightStream& stream, const Server& server, const ServedModel& served) {
  const std::string& url = server.connection.url();
  const Json ours = config_of(stream);
  Json theirs = config_of(server);
  if (!theirs.is_null() || served.is_quantised == false) {
    if (format_in(ours) != format_in(theirs)) {
      fail("{} takes {}, and would be sent {}. Quantise on the way if, and only if, it was started from such weights.",
           url, format_in(theirs), format_in(ours));
    }
  }
  if (theirs.is_null() && served.is_quantised == true && member(ours, "quantization_config").is_null()) {
    fail(
        "{} runs a quantised model, and the config of {} cannot be read here to tell whether it quantises what it "
        "loads. Quantise on the way if it was started from such weights, or else make that config readable.",
        url, printable(server.origin.string()));
  }
  if (theirs.is_null())
    log::warning("the config of {}, which {} runs, cannot be read here, so the weights are not checked against it",
                 printable(server.origin.string()), url);
  if (theirs.is_null() && !served.model_type.empty()) theirs["model_type"] = served.model_type;
  for (const char* key : kShapingKeys) {
    const Json &sent = setting(ours, key), &running = setting(theirs, key);
    if (sent.is_null() || running.is_null() || sent == running) continue;
    fail("{} runs a model whose {} is {}, and these weights have {}. Start it from a checkpoint of this model.", url,
         key, show(running), show(sent));
  }
}

void require_servable_adapter(const live::WeightStream& stream) {
  for (const TensorInfo& tensor : stream.tensors()) {
    const auto has = [&](const char* part) { return tensor.name.find(part) != std::string::npos; };
    if (has(".lora_A") || has(".lora_B") || has(".lora_embedding_")) continue;
    fail("servers take only plain LoRA factors, and this adapter has {}{}. Send it merged into its base.", tensor.name,
         has("lora_magnitude_vector") ? ", of DoRA" : "");
  }
}

bool has_fused_experts(const live::WeightStream& adapter) {
  return std::ranges::any_of(adapter.tensors(), [](const TensorInfo& tensor) {
    return tensor.name.find(".experts.lora_") != std::string::npos;
  });
}

}  // namespace mbridge::servers
