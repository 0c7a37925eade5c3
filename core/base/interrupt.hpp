#pragma once

#include <csignal>

#include "core/base/error.hpp"

namespace mbridge {

struct Interrupted : Error {
  Interrupted() : Error("interrupted") {}
};

// While one exists, SIGINT and SIGTERM ask the job to stop at its next check. A second signal ends the process.
class InterruptScope {
 public:
  InterruptScope();
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

 private:
  struct sigaction previous_interrupt_ {};
  struct sigaction previous_terminate_ {};
};

void throw_if_interrupted();

// From now on SIGINT, SIGTERM and SIGUSR1 only ask a run to save and stop, and interrupt no job. A second SIGINT ends
// the process.
void defer_signals();
void defer_user_signal();  // SIGUSR1 alone, while a run starts
bool stop_requested();

}  // namespace mbridge
