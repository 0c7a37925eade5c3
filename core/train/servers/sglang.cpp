#include "core/train/servers/sglang.hpp"

namespace mbridge::servers {

using enum ServerState::Weights;

ServedModel Sglang::describe() const {
  const Json type = member(connection.impatient().get("/model_info"), "model_type");
  return {.model_type = type.is_string() ? type.get<std::string>() : ""};
}

void Sglang::load_model(const Path& folder) {
  change_weights(mixed, "/update_weights_from_disk",
                 {{"model_path", folder.string()}, {"load_format", "auto"}, {"flush_cache", true}});
  state.weights = fresh;
}

// Each load gets a new id, by which the prefix cache tells adapters apart.
void Sglang::load_adapter(const std::string& name, const Path& folder, bool /*has_fused_experts*/) {
  try {
    change_weights(unknown_adapter, "/unload_lora_adapter", {{"lora_name", name}});
  } catch (const ServerError& error) {
    // It has none of this name. Its list of models cannot tell, as that leaves out one whose unloading was cut short.
    if (error.status != 400) throw;
  }
  change_weights(unknown_adapter, "/load_lora_adapter", {{"lora_name", name}, {"lora_path", folder.string()}});
  state.weights = fresh;
}

std::vector<Completion> Sglang::complete(const std::string& adapter, const TokenIds& prompt, int64_t n,
                                         const Sampling& sampling) const {
  // A batch rather than `n`, whose copies would share a seed.
  Json request = {{"input_ids", std::vector<TokenIds>(n, prompt)}};
  if (!adapter.empty()) request["lora_path"] = adapter;
  for (int64_t i = 0; i < n; ++i) {
    request["sampling_params"].push_back({{"max_new_tokens", sampling.most_tokens},
                                          {"temperature", sampling.temperature},
                                          {"top_p", sampling.top_p},
                                          {"top_k", sampling.top_k > 0 ? sampling.top_k : -1},
                                          {"min_p", 0.0},
                                          {"repetition_penalty", 1.0},
                                          {"presence_penalty", 0.0},
                                          {"frequency_penalty", 0.0},
                                          {"sampling_seed", sampling.seed + i},
                                          {"stop_token_ids", sampling.stop_ids},
                                          {"ignore_eos", sampling.stop_ids.empty()}});  // it ignores stop ids too
  }
  std::vector<Completion> completions;
  for (const Json& each : connection.post("/generate", request))
    completions.push_back(completion_from(each.at("output_ids"), each.at("meta_info").at("finish_reason").at("type")));
  return completions;
}

}  // namespace mbridge::servers
