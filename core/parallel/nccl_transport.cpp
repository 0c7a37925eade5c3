#include <cuda_runtime_api.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <functional>
#include <list>
#include <map>
#include <thread>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/module.hpp"
#include "core/parallel/stall.hpp"

namespace mbridge::parallel {
namespace {

using graph::Collective;
using graph::Group;

void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) fail("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

void check(ncclResult_t status, const char* doing) {
  if (status != ncclSuccess)
    fail("NCCL failed while {}: {}. {}", doing, ncclGetErrorString(status), ncclGetLastError(nullptr));
}

cudaStream_t handle_of(Stream& stream) { return static_cast<cudaStream_t>(stream.native_handle()); }

// A point in a stream. CUDA keeps it until what waits for it has passed.
std::shared_ptr<CUevent_st> mark(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
  std::shared_ptr<CUevent_st> owned(event, cudaEventDestroy);
  check(cudaEventRecord(event, stream), "recording an event");
  return owned;
}

struct NcclTransfer final : graph::Transfer {
  explicit NcclTransfer(std::shared_ptr<CUevent_st> end) : end(std::move(end)) {}
  void wait(Stream& stream) override { check(cudaStreamWaitEvent(handle_of(stream), end.get()), "queueing a wait"); }

  std::shared_ptr<CUevent_st> end;
};

// NCCL has no time limits, so a thread watches that its calls and transfers end, and ends the process if one does not.
class Watchdog {
 public:
  Watchdog(int rank, int device, Seconds limit)
      : thread_([this, rank, device, limit](const std::stop_token& stop) {
          cudaSetDevice(device);
          std::unique_lock lock(mutex_);
          while (!stop.stop_requested()) {
            std::condition_variable_any().wait_for(lock, stop, std::chrono::milliseconds(200), [] { return false; });
            std::erase_if(watched_, [](const Watched& each) { return each.has_ended(); });
            if (watched_.empty() || std::chrono::steady_clock::now() - watched_.front().start < limit) continue;
            const Watched& late = watched_.front();
            std::vector<std::string> peers(late.peers.size());
            std::transform(late.peers.begin(), late.peers.end(), peers.begin(),
                           [](int peer) { return std::to_string(peer); });
            log::write(log::Level::error,
                       fmt::format("rank {}: {}", rank,
                                   stall_message(limit, "one of the ranks " + list_some(peers), late.purpose)));
            _exit(1);
          }
        }) {}

  void watch(std::function<bool()> has_ended, std::vector<int> peers, std::string_view purpose) {
    const std::lock_guard lock(mutex_);
    watched_.push_back({std::move(has_ended), std::move(peers), purpose, std::chrono::steady_clock::now()});
  }

  // For a call that holds up the host until its peers make theirs. It is watched while the result lives.
  [[nodiscard]] std::shared_ptr<void> watch_call(std::vector<int> peers, std::string_view purpose) {
    auto call = std::make_shared<bool>();
    watch([weak = std::weak_ptr(call)] { return weak.expired(); }, std::move(peers), purpose);
    return call;
  }

 private:
  struct Watched {
    std::function<bool()> has_ended;
    std::vector<int> peers;
    std::string_view purpose;
    std::chrono::steady_clock::time_point start;
  };

  std::mutex mutex_;
  std::list<Watched> watched_;
  std::jthread thread_;
};

// As in the CUDA back end: a launcher may show each rank all GPUs, or only its own.
int choose_device(int index) {
  int devices = 0;
  check(cudaGetDeviceCount(&devices), "looking for a GPU");
  check(cudaSetDevice(index % devices), "choosing the device");
  return index % devices;
}

std::vector<int> peers_of(const Collective& c) {
  if (c.kind != Collective::Kind::exchange) return c.group->ranks;
  std::set<int> peers;
  for (const graph::Message& m : c.sends) peers.insert(m.peer);
  for (const graph::Message& m : c.receives) peers.insert(m.peer);
  return {peers.begin(), peers.end()};
}

ncclDataType_t summed_type(DType dtype) {
  if (dtype != DType::bf16 && dtype != DType::f32) fail("ranks sum bfloat16 or float32, not {}", name_of(dtype));
  return dtype == DType::bf16 ? ncclBfloat16 : ncclFloat32;
}

// Each group has a communicator and a stream of its own, so a sum of gradients does not hold up the next layer.
class NcclTransport final : public graph::Transport {
 public:
  NcclTransport(std::unique_ptr<Transport> on_host, int rank, int size, int device, Seconds limit)
      : on_host_(std::move(on_host)), watchdog_(rank, choose_device(device), limit) {
    // Communicators that run at once can deadlock, unless NCCL starts their kernels in the order of the host's calls.
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
    Group world{std::vector<int>(size), rank};
    for (int i = 0; i < size; ++i) world.ranks[i] = i;
    pipeline_ = open(world);
  }
  NcclTransport(const NcclTransport&) = delete;
  ~NcclTransport() override {
    if (std::uncaught_exceptions() == 0) cudaDeviceSynchronize();
    for (const auto& [ranks, channel] : channels_) close(channel);
    close(pipeline_);
  }

  std::string description() const override {
    int version = 0;
    ncclGetVersion(&version);
    return fmt::format("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  }

  bool has_collectives() const override { return true; }
  void connect(const Group& group) override { channels_[group.ranks] = open(group); }
  void exchange_on_host(const Collective& messages) override { on_host_->exchange_on_host(messages); }

  std::unique_ptr<graph::Transfer> start(Stream& stream, const Collective& c) override {
    const Channel& channel = c.group != nullptr ? channels_.at(c.group->ranks) : pipeline_;
    check(cudaStreamWaitEvent(channel.stream, mark(handle_of(stream)).get()), "queueing a wait");
    const std::vector<int> peers = peers_of(c);
    const auto call = watchdog_.watch_call(peers, c.purpose);  // the first use of a link connects it
    c.kind == Collective::Kind::exchange ? queue_messages(channel, c) : queue_collective(channel, c);
    auto transfer = std::make_unique<NcclTransfer>(mark(channel.stream));
    watchdog_.watch([end = transfer->end] { return cudaEventQuery(end.get()) != cudaErrorNotReady; }, peers, c.purpose);
    return transfer;
  }

 private:
  struct Channel {
    std::vector<int> ranks;
    ncclComm_t communicator = nullptr;
    cudaStream_t stream = nullptr;
  };

  Channel open(const Group& group) {
    ncclUniqueId id{};
    Collective telling{.purpose = "the address for NCCL"};
    if (group.index == 0) check(ncclGetUniqueId(&id), "starting");
    if (group.index != 0) telling.receives.push_back({group.ranks[0], &id, sizeof id});
    for (int i = 1; group.index == 0 && i < group.size(); ++i)
      telling.sends.push_back({group.ranks[i], &id, sizeof id});
    if (group.size() > 1) on_host_->exchange_on_host(telling);

    const auto call = watchdog_.watch_call(group.ranks, "what NCCL needs to start");
    Channel channel{group.ranks};
    int lowest = 0, highest = 0;
    check(ncclCommInitRank(&channel.communicator, group.size(), id, group.index),
          "joining the ranks, which each need a GPU of their own");
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "asking about streams");
    check(cudaStreamCreateWithPriority(&channel.stream, cudaStreamNonBlocking, highest), "making a stream");
    return channel;
  }

  // A send's kernel can end before the network has carried its data, which aborting would drop. Destroying waits for
  // other ranks, so all close their channels in one order, and a rank that has failed aborts.
  void close(const Channel& channel) {
    const auto call = watchdog_.watch_call(channel.ranks, "the last data");
    (std::uncaught_exceptions() == 0 ? ncclCommDestroy : ncclCommAbort)(channel.communicator);
    cudaStreamDestroy(channel.stream);
  }

  static void queue_messages(const Channel& channel, const Collective& c) {
    const auto member = [&](int rank) {
      return static_cast<int>(std::find(channel.ranks.begin(), channel.ranks.end(), rank) - channel.ranks.begin());
    };
    check(ncclGroupStart(), "exchanging");
    for (const graph::Message& m : c.sends)
      check(ncclSend(m.data, m.bytes, ncclUint8, member(m.peer), channel.communicator, channel.stream), "sending");
    for (const graph::Message& m : c.receives)
      check(ncclRecv(m.data, m.bytes, ncclUint8, member(m.peer), channel.communicator, channel.stream), "receiving");
    check(ncclGroupEnd(), "exchanging");
  }

  static void queue_collective(const Channel& channel, const Collective& c) {
    const int64_t each = c.whole.width / c.group->size();
    void* own = c.whole.slice_columns(c.group->index * each, each).data;
    if (c.kind == Collective::Kind::all_gather) {
      check(ncclAllGather(own, c.whole.data, each * size_of(c.whole.dtype), ncclUint8, channel.communicator,
                          channel.stream),
            "gathering");
    } else {
      const ncclDataType_t type = summed_type(c.whole.dtype);
      check(ncclReduceScatter(c.whole.data, own, each, type, ncclSum, channel.communicator, channel.stream), "summing");
    }
  }

  std::unique_ptr<Transport> on_host_;
  Watchdog watchdog_;
  Channel pipeline_;
  std::map<std::vector<int>, Channel> channels_;
};

}  // namespace
}  // namespace mbridge::parallel

// Takes over the transport for host memory.
MBRIDGE_EXPORT mbridge::graph::Transport* mbridge_open_nccl_transport(mbridge::graph::Transport* on_host, int rank,
                                                                      int size, int device, double limit_seconds) {
  return new mbridge::parallel::NcclTransport(std::unique_ptr<mbridge::graph::Transport>(on_host), rank, size, device,
                                              mbridge::parallel::Seconds(limit_seconds));
}
