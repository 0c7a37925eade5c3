#include "core/backends/host_backend.hpp"

#include <chrono>

#include "core/backends/host_memory.hpp"

namespace mbridge {
namespace {

struct HostEvent : Event {
  void synchronize() override {}
  double seconds_since(const Event& earlier) const override {
    return std::chrono::duration<double>(time - static_cast<const HostEvent&>(earlier).time).count();
  }

  std::chrono::steady_clock::time_point time;
};

class HostStream : public Stream {
 public:
  explicit HostStream(HostBackend& backend) : backend_(backend) {}

  void run(const ops::Op& op, std::span<std::byte> workspace) override { backend_.run(op, workspace); }
  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes > 0) memcpy(to, from, bytes);
  }
  void fill(void* memory, uint8_t value, size_t bytes) override {
    if (bytes > 0) memset(memory, value, bytes);
  }
  void record(Event& event) override { static_cast<HostEvent&>(event).time = std::chrono::steady_clock::now(); }
  void wait(const Event& /*event*/) override {}
  void synchronize() override {}
  void* native_handle() override { return nullptr; }

 private:
  HostBackend& backend_;
};

}  // namespace

size_t HostBackend::free_bytes() const { return available_host_bytes(); }
Buffer HostBackend::allocate(size_t bytes, Memory /*memory*/) { return allocate_on_host(bytes); }
std::unique_ptr<Stream> HostBackend::make_stream() { return std::make_unique<HostStream>(*this); }
std::unique_ptr<Event> HostBackend::make_event() { return std::make_unique<HostEvent>(); }

}  // namespace mbridge
