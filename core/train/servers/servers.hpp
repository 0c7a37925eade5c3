#pragma once

#include <shared_mutex>

#include "core/base/team.hpp"
#include "core/train/live/weight_stream.hpp"
#include "core/train/servers/server.hpp"

namespace mbridge::servers {

class NcclRoute;
class SignalHold;

// An API key comes from the environment, so that no recipe or command line holds it.
struct ServerOptions {
  std::vector<std::string> urls;
  std::string route = "auto";  // of whole weights: "folder", "nccl", or that if all the servers were started for it
  Path folder;                 // which the servers see under the same path; empty for a temporary one
  double timeout_seconds = 300;
  int64_t retries = 2;
  std::string adapter_name = "mbridge";
  int gpu = 0;                 // from which NCCL sends
  live::StreamOptions stream;  // its device is used only for NCCL
};

// Null on the other ranks, for weights that rank 0 reads alone.
using MakeStream = std::function<std::shared_ptr<live::WeightStream>(const live::StreamOptions&)>;

// The inference servers that are to hold a model's weights. Only rank 0 tells them anything. All ranks make this, and
// call sync, together, and a failure is thrown on all of them.
class Servers {
 public:
  // Asks what the servers are, and changes nothing.
  Servers(ServerOptions options, Team& team);
  ~Servers();
  Servers(const Servers&) = delete;

  const ServerOptions& options() const { return options_; }
  bool leads() const { return team_.leads(); }

  // "nccl", "folder" or "adapter".
  const std::string& route() const { return route_; }

  // A failed attempt is reported and redone with a new stream. If the last one fails, the error gives each server's
  // state. Once a server is being changed, SIGINT and SIGTERM wait for the end. Returns a report.
  Json sync(const MakeStream& make_stream);

  // The checks and the report of a sync, with nothing read or sent. For a team of one.
  Json rehearse(const MakeStream& make_stream) const;

  // `n` for each prompt, those of a prompt together. Any rank may ask, on its own. It and sync wait for each other.
  std::vector<Completion> complete(const std::vector<TokenIds>& prompts, int64_t n, const Sampling& sampling) const;

 private:
  void choose_route();
  void check(const live::WeightStream& stream) const;
  Json report_on(const live::WeightStream& stream) const;

  Json attempt(const MakeStream& make_stream, std::optional<SignalHold>& hold);
  void send_by_nccl(live::WeightStream& stream);
  Path send_by_folder(live::WeightStream& stream, std::optional<SignalHold>& hold);
  Json judge(const std::exception_ptr& failure, int64_t attempts);

  ServerOptions options_;
  Team& team_;
  std::vector<std::unique_ptr<Server>> servers_;
  std::vector<ServedModel> served_;
  std::string route_;
  std::unique_ptr<NcclRoute> nccl_;
  mutable std::shared_mutex turn_;
  bool has_failed_ = false, has_adapter_ = false;
};

}  // namespace mbridge::servers
