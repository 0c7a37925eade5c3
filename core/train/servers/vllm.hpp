#pragma once

#include "core/train/servers/server.hpp"

namespace mbridge::servers {

class Vllm final : public Server {
 public:
  Vllm(Connection connection, Path origin, std::string model_name)
      : Server(std::move(connection), std::move(origin)), model_name_(std::move(model_name)) {}

  std::string_view kind() const override { return "vllm"; }
  ServedModel describe() const override;
  void load_model(const Path& folder) override;
  void load_adapter(const std::string& name, const Path& folder, bool has_fused_experts) override;
  bool rereads_model() const override { return false; }
  void resume_if_whole() override;
  std::vector<Completion> complete(const std::string& adapter, const TokenIds& prompt, int64_t n,
                                   const Sampling& sampling) const override;

  // The steps around a transfer by NCCL.
  int workers() const;
  void start_update();
  void finish_update();

 private:
  void pause();
  void resume_with_new_weights();
  void resume();
  bool clear_prefix_cache() const;

  std::string model_name_;
};

}  // namespace mbridge::servers
