#include "core/io/progress.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/text.hpp"

namespace mbridge {

Progress::Progress(std::string verb, uint64_t total_bytes, bool shown)
    : verb_(std::move(verb)), total_(total_bytes), shown_(shown), on_terminal_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (bar_visible_) std::fputs("\r\x1b[K", stderr);
}

void Progress::advance(uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  done_ += bytes;
  draw();
}

void Progress::reach(uint64_t done_bytes, uint64_t total_bytes) {
  const std::lock_guard lock(mutex_);
  done_ = done_bytes;
  total_ = total_bytes;
  draw();
}

void Progress::draw() {
  using namespace std::chrono_literals;
  const auto now = Clock::now();
  if (!shown_ || done_ == 0 || now - last_drawn_ < (on_terminal_ ? 100ms : 10s)) return;
  last_drawn_ = now;
  const double rate = static_cast<double>(done_) / std::chrono::duration<double>(now - start_).count();
  const uint64_t total = std::max(total_, done_);
  const std::string figures =
      fmt::format("{:3}% of {}, {}/s, {} left", 100 * done_ / total, format_bytes(total),
                  format_bytes(static_cast<uint64_t>(rate)), format_seconds(static_cast<double>(total - done_) / rate));
  const std::string line =
      on_terminal_ ? fmt::format("\r{} [{:-<20}] {}\x1b[K", verb_, std::string(20 * done_ / total, '#'), figures)
                   : fmt::format("{} {}\n", verb_, figures);
  std::fputs(line.c_str(), stderr);
  bar_visible_ = on_terminal_;
}

}  // namespace mbridge
