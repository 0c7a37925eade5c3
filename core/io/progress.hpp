#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>

namespace mbridge {

// Shows rate and time left on standard error: a bar on a terminal, otherwise a line now and then.
class Progress {
 public:
  Progress(std::string verb, uint64_t total_bytes, bool shown);
  ~Progress();

  void advance(uint64_t bytes);  // from any thread
  void reach(uint64_t done_bytes, uint64_t total_bytes);

 private:
  using Clock = std::chrono::steady_clock;
  void draw();

  std::string verb_;
  uint64_t total_;
  uint64_t done_ = 0;
  bool shown_;
  bool on_terminal_;
  bool bar_visible_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_drawn_ = start_;
  std::mutex mutex_;
};

}  // namespace mbridge
