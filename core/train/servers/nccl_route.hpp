#pragma once

#include "core/train/live/weight_stream.hpp"
#include "core/train/servers/broadcaster.hpp"
#include "core/train/servers/vllm.hpp"

namespace mbridge::servers {

// One NCCL communicator with the workers of all the servers. It serves many syncs, but none after one has failed.
class NcclRoute {
 public:
  NcclRoute(std::vector<Vllm*> servers, int gpu, double timeout_seconds);
  ~NcclRoute();
  NcclRoute(const NcclRoute&) = delete;

  static void require_gpu(int gpu);

  void send(live::WeightStream& stream);

 private:
  using WhileWaiting = std::function<void()>;

  // Each server answers its request only once `transfer` has done our half of it.
  void post_during(const std::string& route, const std::vector<Json>& bodies,
                   const std::function<void(const WhileWaiting&)>& transfer);
  void send_bucket(const live::WeightStream& stream, const live::Bucket& bucket);

  std::vector<Vllm*> servers_;
  double timeout_seconds_;
  std::unique_ptr<Broadcaster> broadcaster_;
};

}  // namespace mbridge::servers
