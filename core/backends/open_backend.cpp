#include "core/backends/open_backend.hpp"

#include <dlfcn.h>

#include "core/backends/cpu/variants.hpp"
#include "core/backends/reference/reference.hpp"
#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/module.hpp"

namespace mbridge {
namespace {

std::unique_ptr<Backend> open_named(const std::string& device, int index, int threads) {
  const auto load = [&](const std::string& module) {
    return std::unique_ptr<Backend>(load_module<OpenBackend>(module, "mbridge_open_backend")(index, threads));
  };
  if (device == "reference") return reference::make_backend();
  if (device == "cpu") return load(cpu::chosen_module());
  if (device == "emulator") return load("cuda_emulator");
  if (device != "cuda") fail("unknown device '{}': expected auto, cuda, cpu, emulator or reference", device);
  try {
    if (!std::filesystem::exists(installed_plugin_folder().parent_path() / "modules/cuda.so"))
      fail("this mbridge was built without CUDA");
    // Asked first, as loading NVIDIA's libraries takes 170 MB.
    if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) fail("no NVIDIA driver is installed");
    return load("cuda");
  } catch (const Error& error) {
    fail("CUDA is not available: {}", error.what());
  }
}

}  // namespace

std::unique_ptr<Backend> open_backend(const std::string& device, int index, int threads) {
  std::unique_ptr<Backend> backend;
  std::string reason = "as asked";
  if (device != "auto") {
    backend = open_named(device, index, threads);
  } else {
    try {
      backend = open_named("cuda", index, threads);
      reason = "since there is a GPU";
    } catch (const Error& error) {
      backend = open_named("cpu", index, threads);
      reason = fmt::format("since {}", error.what());
    }
  }
  log::info("device: {}, {}", backend->description(), reason);
  return backend;
}

}  // namespace mbridge
