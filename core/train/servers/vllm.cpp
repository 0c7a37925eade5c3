#include "core/train/servers/vllm.hpp"

#include "core/base/log.hpp"
#include "core/base/text.hpp"

namespace mbridge::servers {
namespace {

using enum ServerState::Weights;

// The release in which the prefix cache is known to tell an adapter's versions apart by their paths.
constexpr std::pair<int64_t, int64_t> kCachesByPath{0, 36};

std::pair<int64_t, int64_t> release_of(const Json& version) {
  const std::vector<std::string> parts = split(version.is_string() ? version.get<std::string>() : "", '.');
  if (parts.size() < 2) return {};
  return {parse_integer(parts[0]).value_or(0), parse_integer(parts[1]).value_or(0)};
}

}  // namespace

ServedModel Vllm::describe() const {
  Json config;
  try {
    config = member(connection.get("/server_info?config_format=json"), "vllm_config");
  } catch (const ServerError& error) {
    if (error.status != 404) throw;
    fail("{} takes whole weights only if it is started with VLLM_SERVER_DEV_MODE=1", connection.url());
  }
  ServedModel served{.takes_nccl = member(member(config, "weight_transfer_config"), "backend") == "nccl",
                     .takes_folders = member(member(config, "load_config"), "load_format") != "dummy"};
  if (const Json& model = member(config, "model_config"); model.contains("quantization"))
    served.is_quantised = truthy(model["quantization"]);
  return served;
}

void Vllm::pause() {
  if (!state.is_paused) state.was_paused = truthy(member(connection.impatient().get("/is_paused"), "is_paused"));
  state.is_paused = true;
  connection.post("/pause?mode=wait&clear_cache=true");
}

void Vllm::resume() {
  connection.impatient().post("/resume");
  state.is_paused = state.was_paused = false;
}

bool Vllm::clear_prefix_cache() const {
  // Older releases answer with no body.
  return member(connection.post("/reset_prefix_cache?reset_external=true"), "success") != false;
}

// Until the cache is clear, it mixes the old weights' keys and values with the new ones'.
void Vllm::resume_with_new_weights() {
  if (!clear_prefix_cache()) throw ServerError(503, true, connection.url() + " cannot clear its prefix cache");
  state.weights = fresh;
  resume();
}

void Vllm::resume_if_whole() {
  if (state.is_paused && (state.weights == fresh || (state.weights == earlier && !state.was_paused))) resume();
}

void Vllm::load_model(const Path& folder) {
  pause();
  // It takes its layers apart before it looks for the folder, so even a folder that it cannot see leaves it unfit.
  change_weights(mixed, "/collective_rpc",
                 {{"method", "reload_weights"}, {"kwargs", {{"weights_path", folder.string()}}}});
  resume_with_new_weights();
}

void Vllm::load_adapter(const std::string& name, const Path& folder, bool has_fused_experts) {
  const ServerState::Weights before = state.weights;
  try {
    change_weights(unknown_adapter, "/v1/load_lora_adapter",
                   {{"lora_name", name},
                    {"lora_path", folder.string()},
                    {"load_inplace", true},
                    {"is_3d_lora_weight", has_fused_experts}});
  } catch (const ServerError& error) {
    // A 404 is also its answer when it cannot see the folder.
    if (error.status != 404 && error.status != 405) throw;
    state.weights = before;
    throw ServerError(
        error.status, true,
        fmt::format("{}. It takes adapters only with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
                    error.what()));
  }
  state.weights = fresh;
  if (release_of(member(connection.impatient().get("/version"), "version")) >= kCachesByPath) return;
  try {
    if (clear_prefix_cache()) return;
  } catch (const ServerError& error) {
    if (error.status != 404) throw;
  }
  log::warning(
      "{} did not clear its prefix cache, and may reuse what an earlier adapter of this name computed. Start it with "
      "VLLM_SERVER_DEV_MODE=1 and sync while it is idle, or use vLLM {}.{} or later.",
      connection.url(), kCachesByPath.first, kCachesByPath.second);
}

int Vllm::workers() const {
  const Json size = member(connection.impatient().get("/get_world_size"), "world_size");
  if (!size.is_number_integer() || size < 1 || size > 1 << 20)
    fail("{} gives its number of workers as {}", connection.url(), show(size));
  return size;
}

void Vllm::start_update() {
  pause();
  try {
    return change_weights(mixed, "/start_weight_update", Json::object());
  } catch (const ServerError& error) {
    if (error.status != 500) throw;
    log::debug("{}; ending an update that was left open", error.what());
  }
  try {
    connection.post("/finish_weight_update");
  } catch (const ServerError& error) {
    if (error.status != 500) throw;  // an update ends even if it cannot be finished
  }
  connection.post("/start_weight_update");
}

void Vllm::finish_update() {
  connection.post("/finish_weight_update");
  resume_with_new_weights();
}

std::vector<Completion> Vllm::complete(const std::string& adapter, const TokenIds& prompt, int64_t n,
                                       const Sampling& sampling) const {
  const Json answer = connection.post("/v1/completions", {{"model", adapter.empty() ? model_name_ : adapter},
                                                          {"prompt", prompt},
                                                          {"n", n},
                                                          {"max_tokens", sampling.most_tokens},
                                                          {"temperature", sampling.temperature},
                                                          {"top_p", sampling.top_p},
                                                          {"top_k", sampling.top_k > 0 ? sampling.top_k : -1},
                                                          {"min_p", 0},
                                                          {"repetition_penalty", 1},
                                                          {"presence_penalty", 0},
                                                          {"frequency_penalty", 0},
                                                          {"seed", sampling.seed},
                                                          {"stop_token_ids", sampling.stop_ids},
                                                          {"ignore_eos", true},
                                                          {"return_token_ids", true}});
  std::vector<Completion> completions(answer.at("choices").size());
  for (const Json& choice : answer.at("choices"))
    completions.at(choice.at("index")) = completion_from(choice.at("token_ids"), choice.at("finish_reason"));
  return completions;
}

}  // namespace mbridge::servers
