#pragma once

#include <future>
#include <memory>

#include "core/io/file.hpp"
#include "core/train/servers/completion.hpp"
#include "core/train/servers/connection.hpp"

namespace mbridge::servers {

// What a server says of the model that it runs.
struct ServedModel {
  std::string model_type;  // empty if it does not say
  std::optional<bool> is_quantised;
  bool takes_nccl = false;
  bool takes_folders = true;
};

// As far as our own requests tell. Each is set before the request that may bring it about.
struct ServerState {
  enum class Weights { earlier, mixed, fresh, unknown_adapter };
  Weights weights = Weights::earlier;
  bool is_paused = false;
  bool was_paused = false;  // before we came, so that only whole weights may resume it
};

// One vLLM or SGLang server.
class Server {
 public:
  Server(Connection connection, Path origin) : connection(std::move(connection)), origin(std::move(origin)) {}
  virtual ~Server() = default;

  virtual std::string_view kind() const = 0;

  // Fails if the server was not started so that it can take whole weights.
  virtual ServedModel describe() const = 0;

  // Both leave the server running, with no stale prefix in its cache.
  virtual void load_model(const Path& folder) = 0;
  virtual void load_adapter(const std::string& name, const Path& folder, bool has_fused_experts) = 0;

  // Whether it may read the folder of whole weights again after load_model.
  virtual bool rereads_model() const = 0;

  // After a failure: undoes our pause, if the weights are fit to serve.
  virtual void resume_if_whole() {}

  // Of the adapter, or of the model if that is empty.
  virtual std::vector<Completion> complete(const std::string& adapter, const TokenIds& prompt, int64_t n,
                                           const Sampling& sampling) const = 0;

  // What the state means to the user, and what to do.
  std::string describe_state() const;

  const Connection connection;
  const Path origin;  // the folder or hub id that its model came from
  ServerState state;

 protected:
  // Sends a request that takes the weights through the state `meanwhile`.
  void change_weights(ServerState::Weights meanwhile, const std::string& route, const Json& body);

  Completion completion_from(const Json& tokens, const Json& finish_reason) const;
};

// The server's entry for its model, which tells what kind of server it is.
Json ask_for_model(const Connection& connection);
std::unique_ptr<Server> make_server(const Connection& connection, const Json& model);

// One server's failure does not cut another's work short. The first is thrown once all have ended.
template <class Pointer, class Work>
void for_each_at_once(const std::vector<Pointer>& servers, const Work& work) {
  std::vector<std::future<void>> ends;
  ends.reserve(servers.size());
  for (const Pointer& server : servers) ends.push_back(std::async(std::launch::async, [&] { work(*server); }));
  for (std::future<void>& end : ends) end.get();
}

}  // namespace mbridge::servers
