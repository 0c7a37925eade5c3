#pragma once

#include "core/train/servers/server.hpp"

namespace mbridge::servers {

// It is never paused: an update itself waits for running requests, holds back new ones and flushes the cache.
class Sglang final : public Server {
 public:
  using Server::Server;

  std::string_view kind() const override { return "sglang"; }
  ServedModel describe() const override;
  void load_model(const Path& folder) override;
  void load_adapter(const std::string& name, const Path& folder, bool has_fused_experts) override;
  bool rereads_model() const override { return true; }  // to roll back from a later update that fails
  std::vector<Completion> complete(const std::string& adapter, const TokenIds& prompt, int64_t n,
                                   const Sampling& sampling) const override;
};

}  // namespace mbridge::servers
