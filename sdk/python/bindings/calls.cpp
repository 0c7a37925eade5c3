#include "sdk/python/bindings/calls.hpp"

#include <unistd.h>

#include "core/base/hosting.hpp"

namespace mbridge::python {
namespace {

struct sigaction pythons_action;
bool listening = false;  // only the main thread touches it

bool python_would_raise() {
  const nb::module_ signal = nb::module_::import_("signal");
  return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
}

struct Classes {
  nb::handle error, usage, system;
} classes;

nb::handle add_class(nb::module_& module, const char* name, const char* doc, nb::handle bases) {
  const std::string whole_name = fmt::format("{}.{}", nb::str(module.attr("__name__")).c_str(), name);
  const nb::handle made = PyErr_NewExceptionWithDoc(whole_name.c_str(), doc, bases.ptr(), nullptr);
  module.attr(name) = made;
  return made;
}

// A message may quote a file's name or bytes, which need not be UTF-8.
nb::object message_of(const std::exception& error) {
  const std::string_view text = error.what();
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted&) {
    if (PyErr_CheckSignals() == 0) PyErr_SetNone(PyExc_KeyboardInterrupt);
  } catch (const UsageError& error) {
    PyErr_SetObject(classes.usage.ptr(), message_of(error).ptr());
  } catch (const SystemError& error) {
    PyErr_SetObject(classes.system.ptr(), nb::make_tuple(error.code, message_of(error)).ptr());
  } catch (const Error& error) {
    PyErr_SetObject(classes.error.ptr(), message_of(error).ptr());
  }
}

}  // namespace

CtrlC::CtrlC() {
  if (gettid() != getpid() || listening || !python_would_raise()) return;
  sigaction(SIGINT, nullptr, &pythons_action);
  struct sigaction action = pythons_action;
  action.sa_flags &= ~SA_SIGINFO;
  action.sa_handler = [](int) {
    set_interrupted(true);
    PyErr_SetInterrupt();
  };
  sigaction(SIGINT, &action, nullptr);
  listening = listens_ = true;
}

CtrlC::~CtrlC() {
  if (!listens_) return;
  sigaction(SIGINT, &pythons_action, nullptr);
  set_interrupted(false);
  listening = false;
}

const Registry& plugins() {
  static const Registry registry({});
  return registry;
}

void bind_errors(nb::module_& module) {
  classes.error = add_class(module, "Error", "A job failed.", PyExc_RuntimeError);
  classes.usage = add_class(module, "UsageError", "The request itself is wrong.",
                            nb::make_tuple(classes.error, nb::handle(PyExc_ValueError)));
  classes.system = add_class(module, "SystemCallError", "The system refused a call.",
                             nb::make_tuple(nb::handle(PyExc_OSError), classes.error));
  nb::register_exception_translator(translate);
  module.def("throw_if_interrupted", &throw_if_interrupted, "On any thread, while Ctrl-C is stopping a call.");
}

}  // namespace mbridge::python
