#include "core/backends/host_backend.hpp"

#include <unistd.h>

#include <chrono>
#include <cstdlib>

#include "core/base/error.hpp"
#include "core/base/text.hpp"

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

size_t HostBackend::free_bytes() const { return sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE); }

Buffer HostBackend::allocate(size_t bytes, Memory /*memory*/) {
  void* data = nullptr;
  if (posix_memalign(&data, 256, bytes) != 0) {
    fail("out of memory: {} needed, {} free", format_bytes(bytes), format_bytes(free_bytes()));
  }
  return {static_cast<std::byte*>(data), [](std::byte* memory) { free(memory); }};
}

std::unique_ptr<Stream> HostBackend::make_stream() { return std::make_unique<HostStream>(*this); }
std::unique_ptr<Event> HostBackend::make_event() { return std::make_unique<HostEvent>(); }

}  // namespace mbridge
