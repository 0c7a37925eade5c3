// Drives the hub client for test_hub.py, with repositories that are not real models.
//   hub_resolve (weights | side-files | headers) ID REVISION SCRATCH
//   hub_resolve is-id TEXT...
#include <fmt/core.h>

#include <vector>

#include "core/base/log.hpp"
#include "core/io/hub/hub.hpp"

int main(int argc, char** argv) {
  using namespace mbridge;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  try {
    const std::string& mode = arguments.at(0);
    if (mode == "is-id") {
      for (size_t i = 1; i < arguments.size(); ++i) fmt::print("{}\n", hub::is_model_id(arguments[i]));
      return 0;
    }
    const hub::Request request{.id = arguments.at(1),
                               .revision = arguments.at(2),
                               .weights = mode != "side-files",
                               .progress = [](uint64_t done, uint64_t total) { fmt::print("{} {}\n", done, total); }};
    const auto snapshot = mode == "headers" ? hub::resolve_headers(request, arguments.at(3)) : hub::resolve(request);
    fmt::print("{}\n{}\n", snapshot.folder.string(), snapshot.commit);
    return 0;
  } catch (const std::exception& error) {
    log::write(log::Level::error, error.what());
    return 1;
  }
}
