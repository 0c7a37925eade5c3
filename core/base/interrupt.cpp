#include "core/base/interrupt.hpp"

#include <atomic>

#include "core/base/hosting.hpp"

namespace mbridge {
namespace {

std::atomic<bool> requested = false;
std::atomic<bool> deferred = false, stop = false;

void take_over(int signal, struct sigaction& previous) {
  struct sigaction action {};
  action.sa_handler = [](int) { requested = true; };
  action.sa_flags = SA_RESTART | SA_RESETHAND;
  sigaction(signal, deferred ? nullptr : &action, &previous);
}

void defer(int signal) {
  struct sigaction action {};
  action.sa_handler = [](int) { stop = true; };
  action.sa_flags = signal == SIGINT ? SA_RESTART | SA_RESETHAND : SA_RESTART;
  sigaction(signal, &action, nullptr);
}

}  // namespace

InterruptScope::InterruptScope() {
  take_over(SIGINT, previous_interrupt_);
  take_over(SIGTERM, previous_terminate_);
}

InterruptScope::~InterruptScope() {
  sigaction(SIGINT, &previous_interrupt_, nullptr);
  sigaction(SIGTERM, &previous_terminate_, nullptr);
}

void set_interrupted(bool interrupted) { requested = interrupted; }

void throw_if_interrupted() {
  if (requested) throw Interrupted();
}

void defer_user_signal() { defer(SIGUSR1); }

void defer_signals() {
  deferred = true;
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) defer(signal);
}

bool stop_requested() { return stop; }

}  // namespace mbridge
