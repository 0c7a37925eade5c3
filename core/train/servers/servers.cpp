#include "core/train/servers/servers.hpp"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <thread>

#include "core/base/interrupt.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/base/threads.hpp"
#include "core/train/servers/fit.hpp"
#include "core/train/servers/nccl_route.hpp"
#include "core/train/servers/shared_folder.hpp"
#include "core/train/servers/signal_hold.hpp"

namespace mbridge::servers {
namespace {

using Clock = std::chrono::steady_clock;
using Weights = ServerState::Weights;

constexpr int kRequestsInFlight = 128;

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw UsageError(fmt::format(format, std::forward<Args>(args)...));
}

void pause_after(int64_t failures) {
  const auto end = Clock::now() + std::chrono::milliseconds(250 << std::min<int64_t>(failures, 7));
  for (; Clock::now() < end; throw_if_interrupted()) std::this_thread::sleep_for(std::chrono::milliseconds(50));
}

// Messages may quote bytes that are not UTF-8.
Json from_leader(Team& team, const Json& word) {
  return Json::parse(team.broadcast(word.dump(-1, ' ', false, Json::error_handler_t::replace)));
}

// The message is logged where it would be lost: behind a signal, or an exception that the caller must see as it is.
[[noreturn]] void give_up(const std::string& message, const std::exception_ptr& failure, const Team& team) {
  const auto tell = [&] {
    if (team.leads()) log::write(log::Level::error, message);
  };
  try {
    throw_if_interrupted();
    if (failure) std::rethrow_exception(failure);
  } catch (const Interrupted&) {
    tell();
    throw;
  } catch (const Error&) {  // the message has it
  } catch (const std::filesystem::filesystem_error&) {
  } catch (...) {
    tell();
    throw;
  }
  if (SignalHold::has_signal()) tell();
  throw Error(message);
}

void check_options(const ServerOptions& options) {
  if (options.urls.empty()) refuse("no server is named");
  if (options.route != "auto" && options.route != "nccl" && options.route != "folder")
    refuse("there is no route '{}': expected auto, nccl or folder", options.route);
  if (!(options.timeout_seconds > 0) || options.retries < 0)
    refuse("the time-out must be above 0, and the number of retries at least 0");
  if (options.stream.content != live::Content::adapter) return;
  if (options.adapter_name.empty()) refuse("the adapter needs a name");
  if (options.route == "nccl") refuse("an adapter alone cannot take the route nccl. Merge it, or send it by a folder.");
  if (!options.stream.quantise.empty()) refuse("an adapter alone cannot be quantised. Merge it, or send it as it is.");
}

// What needs a folder: a server's model, or one of its adapters. Machines that share the folder each have a localhost.
std::string reader_name(const Server& server, const std::string& adapter) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  if (server.connection.is_local()) gethostname(host.data(), HOST_NAME_MAX);
  return fmt::format("{} {} {}", host.data(), server.connection.url(), adapter);
}

// SplitMix64's finaliser, cut to what servers take, with room for them to add a completion's index.
uint64_t seed_of(uint64_t seed, uint64_t prompt) {
  const auto mix = [](uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  };
  return mix(mix(seed) + prompt + 1) >> 2;
}

}  // namespace

Servers::Servers(ServerOptions options, Team& team) : options_(std::move(options)), team_(team) {
  check_options(options_);
  std::vector<Connection> connections;
  for (const std::string& url : options_.urls) {
    const Connection connection(url, options_.timeout_seconds);
    if (std::ranges::count(connections, connection.url(), &Connection::url) > 0)
      refuse("{} is named twice", connection.url());
    connections.push_back(connection);
  }
  Json found;
  std::exception_ptr failure;
  try {
    for (size_t i = 0; team.leads() && i < connections.size(); ++i) {
      found["models"].push_back(ask_for_model(connections[i]));
      servers_.push_back(make_server(connections[i], found["models"].back()));
    }
    if (team.leads()) choose_route();
    found["route"] = route_;
  } catch (const std::exception& error) {
    failure = std::current_exception();
    found["error"] = error.what();
  }
  found = from_leader(team, found);
  if (failure) std::rethrow_exception(failure);
  if (found.contains("error")) throw Error(found["error"].get<std::string>());
  for (size_t i = servers_.size(); i < connections.size(); ++i)
    servers_.push_back(make_server(connections[i], found["models"][i]));
  route_ = found["route"];
  options_.stream.every_rank_receives = false;
  if (route_ != "nccl") options_.stream.device = nullptr;
}

Servers::~Servers() = default;

void Servers::choose_route() {
  route_ = options_.stream.content == live::Content::adapter ? "adapter" : options_.route;
  for (size_t i = 0; route_ != "adapter" && i < servers_.size(); ++i) served_.push_back(servers_[i]->describe());
  if (route_ == "auto") route_ = std::ranges::all_of(served_, &ServedModel::takes_nccl) ? "nccl" : "folder";
  for (size_t i = 0; i < servers_.size(); ++i) {
    const Server& server = *servers_[i];
    const std::string& url = server.connection.url();
    if (route_ == "nccl" && !served_[i].takes_nccl)
      fail(R"(the route nccl needs vLLM with --weight-transfer-config '{{"backend": "nccl"}}', and {} is not)", url);
    if (route_ == "folder" && !served_[i].takes_folders)
      fail("{} was started with --load-format dummy, and so reads no folder. Use the route nccl.", url);
    if (route_ != "nccl" && options_.folder.empty() && !server.connection.is_local())
      refuse("{} is not on this machine, so name a folder that it sees under the same path", url);
  }
  if (route_ == "nccl") NcclRoute::require_gpu(options_.gpu);
}

void Servers::check(const live::WeightStream& stream) const {
  if (stream.is_adapter()) return require_servable_adapter(stream);
  for (size_t i = 0; i < servers_.size(); ++i) require_fit(stream, *servers_[i], served_[i]);
}

Json Servers::report_on(const live::WeightStream& stream) const {
  uint64_t bytes = 0;
  for (const TensorInfo& tensor : stream.tensors()) bytes += tensor.bytes();
  Json report = {
      {"route", route_}, {"tensors", stream.tensors().size()}, {"buckets", stream.buckets().size()}, {"bytes", bytes}};
  for (const auto& server : servers_)
    report["servers"].push_back({{"url", server->connection.url()}, {"kind", server->kind()}});
  if (stream.is_adapter()) report["adapter_name"] = options_.adapter_name;
  return report;
}

Json Servers::rehearse(const MakeStream& make_stream) const {
  const std::shared_ptr<live::WeightStream> stream = make_stream(options_.stream);
  check(*stream);
  Json report = report_on(*stream);
  if (route_ != "nccl") report["folder"] = SharedFolder::resolve(options_.folder).string();
  return report;
}

void Servers::send_by_nccl(live::WeightStream& stream) {
  if (!team_.leads()) {
    while (stream.next()) continue;
    return;
  }
  std::vector<Vllm*> servers;
  servers.reserve(servers_.size());
  for (const auto& server : servers_) servers.push_back(&dynamic_cast<Vllm&>(*server));
  if (!nccl_) nccl_ = std::make_unique<NcclRoute>(std::move(servers), options_.gpu, options_.timeout_seconds);
  nccl_->send(stream);
}

// Returns the folder if a server still needs it.
Path Servers::send_by_folder(live::WeightStream& stream, std::optional<SignalHold>& hold) {
  if (!team_.leads()) {
    stream.write({});
    if (!hold) hold.emplace();
    return {};
  }
  const SharedFolder folder(options_.folder);
  stream.write({.destination = folder.weights()});
  throw_if_interrupted();
  if (!hold) hold.emplace();
  const std::string adapter = stream.is_adapter() ? options_.adapter_name : "";
  for (const auto& server : servers_) folder.add_reader(reader_name(*server, adapter));
  for_each_at_once(servers_, [&](Server& server) {
    const std::string reader = reader_name(server, adapter);
    try {
      stream.is_adapter() ? server.load_adapter(adapter, folder.weights(), has_fused_experts(stream))
                          : server.load_model(folder.weights());
    } catch (const ServerError& error) {
      // A server that has not answered may yet read it.
      if (error.has_ended() && server.state.weights != Weights::fresh) folder.remove_reader(reader);
      if (error.status < 400 || error.was_turned_away() || server.state.weights == Weights::fresh) throw;
      throw ServerError(error.status, true,
                        fmt::format("{} (the server must see {})", error.what(), folder.weights().string()));
    }
    // An adapter is read again whenever it has been pushed out of the server's memory.
    if (!stream.is_adapter() && !server.rereads_model()) folder.remove_reader(reader);
    folder.release_earlier(reader);
  });
  return folder.has_readers() ? folder.weights() : Path();
}

// A rank that fails drops its stream, which stops the others'.
Json Servers::attempt(const MakeStream& make_stream, std::optional<SignalHold>& hold) {
  const std::shared_ptr<live::WeightStream> stream = make_stream(options_.stream);
  if (!team_.leads() && (!stream || stream->leads())) return {};  // rank 0 reads alone
  if (team_.leads()) check(*stream);
  Json report = report_on(*stream);
  if (route_ == "nccl") {
    throw_if_interrupted();
    if (!hold) hold.emplace();
    send_by_nccl(*stream);
  } else if (const Path kept = send_by_folder(*stream, hold); !kept.empty()) {
    report["kept_folder"] = kept.string();
  }
  return report;
}

// Leaves the servers as well as can be, and says whether to go again.
Json Servers::judge(const std::exception_ptr& failure, int64_t attempts) {
  std::string cause;
  bool may_pass = false;
  try {
    std::rethrow_exception(failure);
  } catch (const ServerError& error) {
    cause = error.what();
    may_pass = error.may_pass() || error.status == 400;  // SGLang's answer to any failed load
  } catch (const std::exception& error) {
    cause = error.what();
  }
  nccl_.reset();
  std::string states;
  bool is_whole = true;
  for (const auto& server : servers_) {
    try {
      server->resume_if_whole();
    } catch (const Error& error) {
      log::warning("{}", error.what());
    }
    states += "\n  " + server->describe_state();
    is_whole &= server->state.weights == Weights::earlier && !server->state.is_paused;
  }
  if (may_pass && attempts <= options_.retries && !(is_whole && SignalHold::has_signal())) {
    log::warning("the sync failed, and will be redone in full ({} of {}): {}", attempts, options_.retries, cause);
    return {{"again", true}};
  }
  return {{"error", fmt::format("the sync failed{}: {}{}", attempts > 1 ? fmt::format(" {} times", attempts) : "",
                                cause, states)}};
}

Json Servers::sync(const MakeStream& make_stream) {
  const std::lock_guard alone(turn_);
  const Clock::time_point start = Clock::now();
  for (const auto& server : servers_) {
    if (server->state.weights == Weights::fresh) server->state.weights = Weights::earlier;
  }
  has_failed_ = true;
  std::optional<SignalHold> hold;
  for (int64_t attempts = 1;; ++attempts) {
    Json outcome;
    std::exception_ptr failure;
    try {
      outcome = attempt(make_stream, hold);
    } catch (...) {
      failure = std::current_exception();
    }
    if (failure && team_.leads()) outcome = judge(failure, attempts);
    outcome = from_leader(team_, outcome);
    if (outcome.contains("again")) {
      pause_after(attempts);
      continue;
    }
    if (outcome.contains("error")) give_up(outcome["error"], failure, team_);
    if (failure) std::rethrow_exception(failure);
    has_failed_ = false;
    has_adapter_ = route_ == "adapter";
    outcome.update({{"attempts", attempts}, {"seconds", std::chrono::duration<double>(Clock::now() - start).count()}});
    return outcome;
  }
}

std::vector<Completion> Servers::complete(const std::vector<TokenIds>& prompts, int64_t n,
                                          const Sampling& sampling) const {
  if (n < 1 || sampling.most_tokens < 1) refuse("a prompt needs at least one completion, of at least one token");
  const std::shared_lock between_syncs(turn_);
  if (has_failed_) fail("the last sync failed, so the servers' completions would be of unknown weights");
  std::vector<Completion> all(prompts.size() * n);
  parallel_for(prompts.size(), kRequestsInFlight, [&](size_t index, int /*worker*/) {
    const Server& server = *servers_[(index + team_.rank()) % servers_.size()];
    Sampling own = sampling;
    own.seed = seed_of(sampling.seed, index);
    for (int64_t attempts = 1;; ++attempts) {
      try {
        std::vector<Completion> some =
            server.complete(has_adapter_ ? options_.adapter_name : "", prompts[index], n, own);
        if (std::ssize(some) != n) fail("{} gave {} completions, not {}", server.connection.url(), some.size(), n);
        std::ranges::move(some, all.begin() + static_cast<int64_t>(index) * n);
        return;
      } catch (const Json::exception& error) {
        fail("{} did not answer with token ids; is it an old release? {}", server.connection.url(), error.what());
      } catch (const ServerError& error) {
        if (!error.may_pass() || attempts > options_.retries) throw;
        log::warning("{}; asking again", error.what());
      }
      pause_after(attempts);
    }
  });
  return all;
}

}  // namespace mbridge::servers
