#include "core/base/module.hpp"

#include <boost/dll/runtime_symbol_info.hpp>
#include <boost/dll/shared_library.hpp>

#include "core/base/error.hpp"
#include "core/base/hosting.hpp"

namespace mbridge {
namespace {

std::filesystem::path& installation() {
  static std::filesystem::path folder = boost::dll::program_location().parent_path().parent_path().string();
  return folder;
}

}  // namespace

void set_installation(const std::filesystem::path& folder) { installation() = folder; }

std::string_view version() { return MBRIDGE_VERSION; }

std::filesystem::path installation_folder() { return installation(); }

std::filesystem::path installed_plugin_folder() { return installation() / MBRIDGE_PLUGIN_DIR; }

void* load_symbol(const std::filesystem::path& library, const std::string& symbol) {
  try {
    // Never unloaded: objects and callbacks made by the library outlive any scope here.
    const auto mode = boost::dll::load_mode::rtld_now | static_cast<boost::dll::load_mode::type>(RTLD_NODELETE);
    const boost::dll::shared_library loaded(std::filesystem::absolute(library).string(), mode);
    if (!loaded.has(symbol)) fail("{} has no entry point {}", library.string(), symbol);
    return reinterpret_cast<void*>(&loaded.get<void()>(symbol));
  } catch (const boost::system::system_error& error) {
    fail("{} cannot be loaded: {}", library.string(), error.what());
  }
}

void* load_module_symbol(const std::string& module, const std::string& symbol) {
  return load_symbol(installation() / MBRIDGE_MODULE_DIR / (module + ".so"), symbol);
}

}  // namespace mbridge
