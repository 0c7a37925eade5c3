#include <cuda_runtime_api.h>
#include <nccl.h>

#include <thread>
#include <utility>

#include "core/base/error.hpp"
#include "core/base/module.hpp"
#include "core/train/servers/broadcaster.hpp"

namespace mbridge::servers {
namespace {

constexpr std::chrono::microseconds kPollingPause(100);

void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) fail("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

void check(ncclResult_t status, const char* doing) {
  if (status != ncclSuccess && status != ncclInProgress)
    fail("NCCL failed while {}: {}. {}", doing, ncclGetErrorString(status), ncclGetLastError(nullptr));
}

// As the receiver names them.
ncclDataType_t nccl_type(DType dtype) {
  switch (dtype) {
    case DType::bf16: return ncclBfloat16;
    case DType::f16: return ncclFloat16;
    case DType::f32: return ncclFloat32;
    case DType::f64: return ncclFloat64;
    case DType::f8_e4m3: return ncclFloat8e4m3;
    case DType::i8: return ncclInt8;
    case DType::u8: return ncclUint8;
    case DType::i32: return ncclInt32;
    case DType::i64: return ncclInt64;
    default: fail("vLLM cannot receive {} over NCCL", name_of(dtype));
  }
}

// The current device belongs to the caller's thread, which may be PyTorch's.
class DeviceScope {
 public:
  explicit DeviceScope(int gpu) {
    cudaGetDevice(&previous_);
    cudaSetDevice(gpu);
  }
  ~DeviceScope() { cudaSetDevice(previous_); }
  DeviceScope(const DeviceScope&) = delete;

 private:
  int previous_ = 0;
};

// The communicator does not block, so that a server that never answers costs a time-out and not the process.
class NcclBroadcaster final : public Broadcaster {
 public:
  explicit NcclBroadcaster(int gpu) : gpu_(gpu) {
    int gpus = 0;
    check(cudaGetDeviceCount(&gpus), "looking for a GPU");
    if (gpu < 0 || gpu >= gpus) fail("there is no GPU {}", gpu);
    const DeviceScope device(gpu_);
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "making a stream");
  }
  NcclBroadcaster(const NcclBroadcaster&) = delete;

  // Destroying a communicator would wait for the workers.
  ~NcclBroadcaster() override {
    const DeviceScope device(gpu_);
    if (communicator_ != nullptr) ncclCommAbort(communicator_);
    cudaFree(room_);
    cudaStreamDestroy(stream_);
  }

  std::string unique_id() override {
    check(ncclGetUniqueId(&id_), "starting");
    return {id_.internal, sizeof id_.internal};
  }

  void join(int world_size, const std::function<void()>& while_waiting) override {
    const DeviceScope device(gpu_);
    const char* doing = "joining the servers, whose GPUs must be other than this one";
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    await_call(ncclCommInitRankConfig(&communicator_, world_size, id_, 0, &config), doing, while_waiting);
    const float zero = 0;
    void* number = upload(std::as_bytes(std::span(&zero, 1)));
    await_call(ncclAllReduce(number, number, 1, ncclFloat32, ncclSum, communicator_, stream_), doing, while_waiting);
    await_stream(doing, while_waiting);
  }

  void send(std::span<const std::byte> bucket, bool is_on_device, const std::vector<BucketTensor>& tensors,
            const std::function<void()>& while_waiting) override {
    const DeviceScope device(gpu_);
    const char* doing = "sending weights";
    // NCCL does not write to the root's buffer when it is also the source.
    std::byte* data = is_on_device ? const_cast<std::byte*>(bucket.data()) : upload(bucket);
    for (const auto& [offset, elements, dtype] : tensors) {
      await_call(ncclBroadcast(data + offset, data + offset, elements, nccl_type(dtype), 0, communicator_, stream_),
                 doing, while_waiting);
      // The stream's queue is bounded, and a call that finds it full cannot be given up.
      if (++queued_ % kMostQueued == 0) await_stream(doing, while_waiting);
    }
    await_stream(doing, while_waiting);
  }

 private:
  static constexpr uint64_t kMostQueued = 256;

  std::byte* upload(std::span<const std::byte> bytes) {
    if (bytes.size() > room_bytes_) {
      room_bytes_ = 0;
      check(cudaFree(std::exchange(room_, nullptr)), "freeing a bucket");
      check(cudaMalloc(&room_, bytes.size()), "making room for a bucket");
      room_bytes_ = bytes.size();
    }
    check(cudaMemcpyAsync(room_, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream_), "copying a bucket");
    return static_cast<std::byte*>(room_);
  }

  ncclResult_t status(const char* doing) const {
    ncclResult_t result = ncclSuccess;
    check(ncclCommGetAsyncError(communicator_, &result), doing);
    check(result, doing);
    return result;
  }

  void await_call(ncclResult_t result, const char* doing, const std::function<void()>& while_waiting) const {
    check(result, doing);
    while (result == ncclInProgress && (result = status(doing)) == ncclInProgress) {
      while_waiting();
      std::this_thread::sleep_for(kPollingPause);
    }
  }

  void await_stream(const char* doing, const std::function<void()>& while_waiting) const {
    cudaError_t result = cudaSuccess;
    while ((result = cudaStreamQuery(stream_)) == cudaErrorNotReady) {
      status(doing);
      while_waiting();
      std::this_thread::sleep_for(kPollingPause);
    }
    check(result, doing);
  }

  int gpu_;
  ncclUniqueId id_{};
  ncclComm_t communicator_ = nullptr;
  cudaStream_t stream_ = nullptr;
  void* room_ = nullptr;
  size_t room_bytes_ = 0;
  uint64_t queued_ = 0;
};

}  // namespace

MBRIDGE_EXPORT Broadcaster* mbridge_open_broadcaster(int gpu) { return new NcclBroadcaster(gpu); }

}  // namespace mbridge::servers
