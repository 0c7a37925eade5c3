// The extension mbridge_native._core. To add a binding, write `void bind_x(nb::module_&)` in bindings/x.cpp, list the
// file in ../CMakeLists.txt and the function below, and give public names a line in ../mbridge_native/__init__.py.
// Wrap long calls in without_gil() (calls.hpp), and pass tensors through arrays.hpp. The target `python_package` builds
// BUILD/python/mbridge_native, which pytest imports when MBRIDGE is BUILD/bin/mbridge. Its stubs are made there too, so
// check types with `mypy BUILD/python/mbridge_native/*.py`.
#include "core/base/module.hpp"

#include <boost/dll/runtime_symbol_info.hpp>
#include <nanobind/stl/string_view.h>

#include "core/base/hosting.hpp"
#include "sdk/python/bindings/calls.hpp"

namespace mbridge::python {
void bind_errors(nb::module_& module);
void bind_ranks(nb::module_& module);
void bind_network(nb::module_& module);
void bind_session(nb::module_& module);
void bind_pretrained(nb::module_& module);
void bind_streams(nb::module_& module);
void bind_live_model(nb::module_& module);
void bind_servers(nb::module_& module);
}  // namespace mbridge::python

NB_MODULE(_core, module) {
  using namespace mbridge::python;
  mbridge::set_installation(boost::dll::this_line_location().parent_path().string());
  nb::set_leak_warnings(false);  // PyTorch keeps some objects until the process ends
  module.def("version", &mbridge::version);
  for (const auto bind : {
           bind_errors,
           bind_ranks,
           bind_network,
           bind_session,
           bind_pretrained,
           bind_streams,
           bind_live_model,
           bind_servers,
       })
    bind(module);
}
