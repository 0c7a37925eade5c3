#include "core/train/servers/server.hpp"

#include "core/train/servers/sglang.hpp"
#include "core/train/servers/vllm.hpp"

namespace mbridge::servers {

std::string Server::describe_state() const {
  using enum ServerState::Weights;
  const std::string& url = connection.url();
  if (state.weights == mixed && state.is_paused) {
    return fmt::format(
        "{} may hold a mix of old and new weights, and is left paused so that it does not serve them. Sync again, "
        "which resumes it, or restart it.",
        url);
  }
  if (state.weights == mixed)
    return fmt::format("{} may be serving a mix of old and new weights. Sync again, or restart it.", url);
  if (state.weights == unknown_adapter)
    return fmt::format("{} may have the old adapter, the new one or neither. Sync again.", url);
  const std::string has =
      fmt::format("{} has {}", url, state.weights == fresh ? "the new weights" : "its earlier weights");
  if (!state.is_paused) return has + ".";
  if (state.was_paused && state.weights != fresh) return has + ", and is paused as it was before this sync.";
  return fmt::format("{}, but may still be paused. Sync again, or POST {}/resume.", has, url);
}

void Server::change_weights(ServerState::Weights meanwhile, const std::string& route, const Json& body) {
  const ServerState::Weights before = std::exchange(state.weights, meanwhile);
  try {
    connection.post(route, body);
  } catch (const ServerError& error) {
    if (error.was_turned_away()) state.weights = before;
    throw;
  }
}

Completion Server::completion_from(const Json& tokens, const Json& finish_reason) const {
  if (finish_reason != "stop" && finish_reason != "length")
    throw ServerError(503, true, fmt::format("{} ended a completion with {}", connection.url(), show(finish_reason)));
  return {tokens.get<TokenIds>(), finish_reason == "stop"};
}

Json ask_for_model(const Connection& connection) {
  const Json models = member(connection.impatient().get("/v1/models"), "data");
  return models.is_array() && !models.empty() ? models[0] : Json();
}

std::unique_ptr<Server> make_server(const Connection& connection, const Json& model) {
  const Json& owner = member(model, "owned_by");
  const auto text = [&](const char* key) {
    return member(model, key).is_string() ? model[key].get<std::string>() : "";
  };
  if (owner == "vllm") return std::make_unique<Vllm>(connection, text("root"), text("id"));
  if (owner == "sglang") return std::make_unique<Sglang>(connection, text("root"));
  fail("{} is neither vLLM nor SGLang: /v1/models gives the owner as {}. Name the server itself, not a router.",
       connection.url(), show(owner));
}

}  // namespace mbridge::servers
