#include "core/train/servers/signal_hold.hpp"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>
#include <string_view>
#include <tuple>

namespace mbridge::servers {
namespace {

constexpr std::array kSignals{SIGINT, SIGTERM};
constexpr std::string_view kNotice =
    "warning: finishing the sync first. If this process is ended now, the servers may be left paused, or with a mix of "
    "old and new weights: then sync again, or restart them.\n";

std::mutex mutex;
int holds = 0;
std::array<struct sigaction, kSignals.size()> previous;
std::atomic<int> held = 0;

void hold(int number) {
  if (held.exchange(number) == 0) {
    std::ignore = write(STDERR_FILENO, kNotice.data(), kNotice.size());
  } else {
    signal(number, SIG_DFL);
    raise(number);
  }
}

}  // namespace

SignalHold::SignalHold() {
  const std::lock_guard lock(mutex);
  if (holds++ > 0) return;
  struct sigaction action {};
  action.sa_handler = hold;
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], nullptr, &previous[i]);
    if (previous[i].sa_handler != SIG_IGN) sigaction(kSignals[i], &action, nullptr);
  }
}

SignalHold::~SignalHold() {
  const std::lock_guard lock(mutex);
  if (--holds > 0) return;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &previous[i], nullptr);
  if (const int number = held.exchange(0)) raise(number);
}

bool SignalHold::has_signal() { return held != 0; }

}  // namespace mbridge::servers
