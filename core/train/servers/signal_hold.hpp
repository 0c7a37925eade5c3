#pragma once

namespace mbridge::servers {

// While one exists, the first SIGINT or SIGTERM only prints what stopping now would cost. It is raised again when the
// last hold ends, for whoever handled it before. A second one ends the process at once.
class SignalHold {
 public:
  SignalHold();
  ~SignalHold();
  SignalHold(const SignalHold&) = delete;
  SignalHold& operator=(const SignalHold&) = delete;

  static bool has_signal();
};

}  // namespace mbridge::servers
