// The CUDA module's entry point: a device, its memory, streams and events.
#include <mutex>

#include "core/backends/cuda/block_scaled_check.hpp"
#include "core/backends/cuda/libraries/libraries.hpp"
#include "core/backends/cuda/runtime.hpp"
#include "core/base/module.hpp"
#include "core/base/text.hpp"

namespace mbridge::cuda {
namespace {

// The current device belongs to the calling thread, so every way in sets it.
void use_device(int index) { check(cudaSetDevice(index), "choosing the device"); }

struct CudaEvent : Event {
  CudaEvent() { check(cudaEventCreate(&event), "making an event"); }
  CudaEvent(const CudaEvent&) = delete;
  ~CudaEvent() override { cudaEventDestroy(event); }

  static cudaEvent_t of(const Event& event) { return static_cast<const CudaEvent&>(event).event; }

  void synchronize() override { check(cudaEventSynchronize(event), "waiting for an event"); }
  double seconds_since(const Event& earlier) const override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, of(earlier), event), "reading a time");
    return milliseconds / 1e3;
  }

  cudaEvent_t event = nullptr;
};

class CudaStream : public Stream {
 public:
  CudaStream(int index, const Device& device) : index_(index), device_(device) {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "making a stream");
  }
  CudaStream(const CudaStream&) = delete;
  // Destroying alone would not wait, and the memory that the work uses may go next.
  ~CudaStream() override {
    cudaStreamSynchronize(stream_);
    cudaStreamDestroy(stream_);
  }

  void run(const ops::Op& op, std::span<std::byte> workspace) override { Context::run(device_, op, use(), workspace); }
  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, use()), "copying");
  }
  void fill(void* memory, uint8_t value, size_t bytes) override {
    if (bytes > 0) check(cudaMemsetAsync(memory, value, bytes, use()), "filling memory");
  }
  void record(Event& event) override { check(cudaEventRecord(CudaEvent::of(event), use()), "recording an event"); }
  void wait(const Event& event) override { check(cudaStreamWaitEvent(use(), CudaEvent::of(event)), "queueing a wait"); }
  void synchronize() override { check(cudaStreamSynchronize(use()), "running kernels"); }
  void* native_handle() override { return stream_; }

 private:
  cudaStream_t use() {
    use_device(index_);
    return stream_;
  }

  int index_;
  const Device& device_;
  cudaStream_t stream_ = nullptr;
};

class CudaBackend : public Backend {
 public:
  explicit CudaBackend(int index) {
    int driver = 0, devices = 0, kilohertz = 0;
    check(cudaDriverGetVersion(&driver), "looking for the driver");
    if (driver == 0) fail("no NVIDIA driver is installed");
    check(cudaGetDeviceCount(&devices), "looking for a GPU");
    if (devices == 0) fail("this machine shows no GPU");
    index_ = index % devices;  // a launcher may show each rank all GPUs, or only its own
    use_device(index_);
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, index_), "asking about the GPU");
    const int capability = 10 * properties.major + properties.minor;
    name_ = fmt::format("{} (sm_{}, {})", properties.name, capability, format_bytes(properties.totalGlobalMem));
    if (!has_kernels_for_device()) fail("this build has no kernels for {}: see MBRIDGE_CUDA_ARCHITECTURES", name_);
    check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, index_), "asking about the GPU");
    // Dense BF16 operations of a multiprocessor in a cycle, on the A100, the H100 and the B200.
    const double each = capability == 80 ? 2048 : capability == 90 ? 4096 : capability == 100 ? 8192 : 0;
    peak_ = each * properties.multiProcessorCount * kilohertz * 1e3;
    libraries_ = open_libraries(capability);
    device_ = {properties.multiProcessorCount, capability, libraries_.get()};
  }

  std::string description() const override { return fmt::format("{} with {}", name_, library_versions()); }

  double peak_flops(DType dtype) override { return dtype == DType::bf16 ? peak_ : 0; }

  size_t free_bytes() const override {
    use_device(index_);
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for the free memory");
    return free;
  }

  Buffer allocate(size_t bytes, Memory memory) override {
    use_device(index_);
    void* data = nullptr;
    const cudaError_t status = memory == Memory::pinned ? cudaMallocHost(&data, bytes) : cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();  // or the next launch would report it again
      if (memory == Memory::pinned) fail("cannot pin {} of host memory", format_bytes(bytes));
      fail("out of memory on {}: {} needed, {} free", name_, format_bytes(bytes), format_bytes(free_bytes()));
    }
    check(status, "allocating");
    if (memory == Memory::pinned) return {static_cast<std::byte*>(data), [](std::byte* block) { cudaFreeHost(block); }};
    return {static_cast<std::byte*>(data), [](std::byte* block) { cudaFree(block); }};
  }

  std::unique_ptr<Stream> make_stream() override {
    use_device(index_);
    return std::make_unique<CudaStream>(index_, device_);
  }

  std::unique_ptr<Event> make_event() override {
    use_device(index_);
    return std::make_unique<CudaEvent>();
  }

  OpPlan prepare(const ops::Op& op) override {
    use_device(index_);
    if (std::holds_alternative<ops::MicroscaledProduct>(op)) std::call_once(checked_, [&] { try_block_scaling(); });
    return Context::prepare(device_, op);
  }

 private:
  void try_block_scaling() {
    if (device_.capability / 10 != 10) return;
    for (const ops::MicroFormat format : {ops::MicroFormat::mxfp8, ops::MicroFormat::nvfp4}) {
      if (block_scaled_products_work(*this, device_, format)) device_.block_scaled.insert(format);
    }
  }

  int index_ = 0;
  double peak_ = 0;
  std::string name_;
  std::unique_ptr<Libraries> libraries_;
  Device device_;
  std::once_flag checked_;
};

}  // namespace
}  // namespace mbridge::cuda

MBRIDGE_EXPORT mbridge::Backend* mbridge_open_backend(int index, int /*threads*/) {
  return new mbridge::cuda::CudaBackend(index);
}
