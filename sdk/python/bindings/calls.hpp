#pragma once

#include <nanobind/nanobind.h>

#include <csignal>

#include "core/base/interrupt.hpp"
#include "core/registry/registry.hpp"

// What every call from Python into the core needs. The core's errors become mbridge_native.Error, its UsageError is
// also a ValueError, its SystemError also an OSError, and Interrupted is KeyboardInterrupt.
namespace mbridge::python {

namespace nb = nanobind;

// While one exists on the main thread, Ctrl-C also stops the core at its next throw_if_interrupted(). A program with a
// SIGINT handler of its own is not interrupted: that handler runs after the call. It needs the GIL.
class CtrlC {
 public:
  CtrlC();
  ~CtrlC();
  CtrlC(const CtrlC&) = delete;
  CtrlC& operator=(const CtrlC&) = delete;

 private:
  bool listens_ = false;
};

// Runs `work`, which must take the GIL again to touch a Python object.
template <class Work>
decltype(auto) without_gil(Work&& work) {
  const CtrlC ctrl_c;
  const nb::gil_scoped_release released;
  try {
    return std::forward<Work>(work)();
  } catch (const Error&) {
    throw_if_interrupted();  // a transfer that Ctrl-C has stopped fails like any other
    throw;
  }
}

// Those of MBRIDGE_PLUGIN_PATH and of the package, loaded at the first use.
const Registry& plugins();

}  // namespace mbridge::python
