#pragma once

#include "core/graph/device/backend.hpp"

namespace mbridge {

// Memory, streams and events for a back end that works in host memory and is done when a call returns.
class HostBackend : public Backend {
 public:
  size_t free_bytes() const override;
  bool is_host() const override { return true; }
  Buffer allocate(size_t bytes, Memory memory) override;
  std::unique_ptr<Stream> make_stream() override;
  std::unique_ptr<Event> make_event() override;

  virtual void run(const ops::Op& op, std::span<std::byte> workspace) = 0;
};

}  // namespace mbridge
