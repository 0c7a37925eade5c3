#include "core/train/servers/nccl_route.hpp"

#include <boost/archive/iterators/base64_from_binary.hpp>
#include <boost/archive/iterators/transform_width.hpp>

#include <atomic>
#include <future>

#include "core/base/interrupt.hpp"
#include "core/base/log.hpp"
#include "core/base/module.hpp"
#include "core/base/text.hpp"

namespace mbridge::servers {
namespace {

using Clock = std::chrono::steady_clock;

std::string base64(const std::string& bytes) {
  namespace iterators = boost::archive::iterators;
  using Encoder = iterators::base64_from_binary<iterators::transform_width<std::string::const_iterator, 6, 8>>;
  return std::string(Encoder(bytes.begin()), Encoder(bytes.end())).append((3 - bytes.size() % 3) % 3, '=');
}

std::unique_ptr<Broadcaster> open_broadcaster(int gpu) {
  try {
    return std::unique_ptr<Broadcaster>(
        load_module<OpenBroadcaster>("nccl_broadcast", "mbridge_open_broadcaster")(gpu));
  } catch (const Error& error) {
    fail("the route nccl needs a GPU, CUDA and NCCL here, and the route folder does not: {}", error.what());
  }
}

}  // namespace

void NcclRoute::require_gpu(int gpu) { open_broadcaster(gpu); }

NcclRoute::NcclRoute(std::vector<Vllm*> servers, int gpu, double timeout_seconds)
    : servers_(std::move(servers)), timeout_seconds_(timeout_seconds), broadcaster_(open_broadcaster(gpu)) {
  const std::string id = base64(broadcaster_->unique_id());
  std::vector<Json> bodies;
  int ranks = 1;
  for (const Vllm* server : servers_) {
    bodies.push_back({{"init_info", {{"nccl_unique_id_b64", id}, {"rank_offset", ranks}}}});
    ranks += server->workers();
  }
  for (Json& body : bodies) body["init_info"]["world_size"] = ranks;
  post_during("/init_weight_transfer_engine", bodies,
              [&](const WhileWaiting& while_waiting) { broadcaster_->join(ranks, while_waiting); });
}

// The workers would otherwise keep their communicator's memory until the next sender comes.
NcclRoute::~NcclRoute() {
  if (!broadcaster_) return;
  for (const Vllm* server : servers_) {
    try {
      server->connection.impatient().post("/shutdown_weight_transfer_engine");
    } catch (const std::exception& error) {
      log::debug("{}", error.what());
    }
  }
}

void NcclRoute::post_during(const std::string& route, const std::vector<Json>& bodies,
                            const std::function<void(const WhileWaiting&)>& transfer) {
  std::atomic<bool> given_up = false;
  std::vector<std::future<Json>> answers;
  const auto deadline = Clock::now() + std::chrono::duration<double>(std::min(timeout_seconds_, 1e7));
  try {
    for (size_t i = 0; i < servers_.size(); ++i) {
      answers.push_back(std::async(std::launch::async, [&, i] {
        return servers_[i]->connection.post(route, bodies[i], [&] {
          if (given_up) throw Interrupted();
        });
      }));
    }
    try {
      transfer([&] {
        for (auto& answer : answers) {
          if (answer.valid() && answer.wait_for(Clock::duration::zero()) == std::future_status::ready) answer.get();
        }
        if (Clock::now() > deadline) fail("NCCL has waited {} for the servers", format_seconds(timeout_seconds_));
      });
    } catch (const ServerError&) {
      throw;
    } catch (const Interrupted&) {
      throw;
    } catch (const Error& error) {
      throw ServerError(0, true, error.what());  // a new communicator may work
    }
    for (auto& answer : answers) {
      if (answer.valid()) answer.get();
    }
  } catch (...) {
    given_up = true;
    broadcaster_.reset();  // before the bucket that it may be reading goes
    throw;
  }
}

void NcclRoute::send_bucket(const live::WeightStream& stream, const live::Bucket& bucket) {
  const live::BucketPlan& plan = stream.buckets()[bucket.index];
  Json update;
  std::vector<BucketTensor> tensors;
  for (size_t i = 0; i < plan.offsets.size(); ++i) {
    const TensorInfo& tensor = stream.tensors()[plan.first + i];
    update["names"].push_back(tensor.name);
    update["dtype_names"].push_back(name_of(tensor.dtype));
    update["shapes"].push_back(std::vector<int64_t>(tensor.shape.begin(), tensor.shape.end()));
    tensors.push_back({plan.offsets[i], static_cast<uint64_t>(element_count(tensor.shape)), tensor.dtype});
  }
  const Backend* device = stream.options().device;
  post_during(
      "/update_weights", std::vector<Json>(servers_.size(), Json{{"update_info", update}}),
      [&](const WhileWaiting& while_waiting) {
        broadcaster_->send({bucket.data, plan.bytes}, device != nullptr && !device->is_host(), tensors, while_waiting);
      });
}

void NcclRoute::send(live::WeightStream& stream) {
  // The servers go on serving while the first bucket is gathered.
  std::shared_ptr<const live::Bucket> bucket = stream.next();
  for_each_at_once(servers_, [](Vllm& server) { server.start_update(); });
  for (; bucket; bucket = stream.next()) {
    send_bucket(stream, *bucket);
    bucket.reset();
  }
  for_each_at_once(servers_, [](Vllm& server) { server.finish_update(); });
}

}  // namespace mbridge::servers
