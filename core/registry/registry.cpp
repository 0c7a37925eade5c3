#include "core/registry/registry.hpp"

#include <elf.h>

#include <span>

#include "core/base/log.hpp"
#include "core/base/module.hpp"
#include "core/base/text.hpp"
#include "core/io/file.hpp"
#include "core/registry/host.hpp"

namespace mbridge {
namespace fs = std::filesystem;
namespace {

// The loader maps a library without checking its length, and a half-copied one would end the process with SIGBUS.
void require_whole_library(const Path& path) {
  const InputFile file(path);
  Elf64_Ehdr header{};
  if (file.size() >= sizeof header) file.read(0, std::as_writable_bytes(std::span(&header, 1)));
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) fail("it is not a shared library");
  if (header.e_shoff + uint64_t{header.e_shnum} * header.e_shentsize > file.size()) fail("it is truncated");
}

template <class T>
std::span<const T> list_of(const T* values, int32_t count) {
  return {values, static_cast<size_t>(values != nullptr ? std::max(count, 0) : 0)};
}

Architecture read_architecture(const Registry::Plugin& plugin, const mb_architecture& raw) {
  Architecture architecture{
      read_name(raw.model_type), read_name(raw.hf_class), {}, plugin.name, plugin.version, plugin.file, raw};
  if (raw.translate == nullptr || raw.describe == nullptr) fail("its {} lacks a callback", architecture.model_type);
  for (const mb_lora_target& target : list_of(raw.lora_targets, raw.lora_target_count)) {
    architecture.lora_targets.push_back({read_name(target.megatron_module), split(read_name(target.hf_modules), ',')});
  }
  return architecture;
}

OpDefinition read_op(const std::string& plugin, const mb_op_definition& raw) {
  OpDefinition op{.name = read_name(raw.name), .user = raw.user, .sizes = raw.sizes};
  if (!op.name.starts_with(plugin + ".")) fail("the name of its op {} does not start with '{}.'", op.name, plugin);
  if (raw.sizes == nullptr || raw.input_count < 1) fail("its op {} lacks a shape rule or an input", op.name);
  op.inputs = raw.input_count;
  for (const int32_t start : list_of(raw.parameter_starts, raw.parameter_count)) {
    if (start < MB_START_ZERO || start > MB_START_TIME_STEP) fail("a parameter of its op {} has no start", op.name);
    op.parameter_starts.push_back(start);
  }
  for (const mb_kernel* each : list_of(raw.kernels, raw.kernel_count)) {
    const mb_kernel kernel = read_sized(each);
    if (kernel.run == nullptr || !op.kernels.emplace(kernel.device, kernel).second)
      fail("its op {} has an empty kernel, or two for one device", op.name);
  }
  if (!op.kernels.contains(MB_REFERENCE)) fail("its op {} has no reference", op.name);
  for (const char* text : list_of(raw.cases, raw.case_count)) op.cases.push_back(read_name(text));
  return op;
}

Registry::Plugin read_plugin(const Path& file) {
  require_whole_library(file);
  const auto entry = reinterpret_cast<decltype(&mb_plugin_entry)>(load_symbol(file, "mb_plugin_entry"));
  const mb_plugin* offered = entry(&host_table());
  if (offered == nullptr)
    fail("it declines this version of mbridge, whose plugin ABI is {}. Rebuild it.", MB_ABI_MAJOR);
  const mb_plugin raw = read_sized(offered);
  if (raw.abi_major != MB_ABI_MAJOR)
    fail("it was built for plugin ABI {}, and this is {}. Rebuild it.", raw.abi_major, MB_ABI_MAJOR);
  if (raw.architecture_count <= 0 || raw.architectures == nullptr) fail("it registers no architecture");
  Registry::Plugin plugin{read_name(raw.name), read_name(raw.version), file.string(), {}};
  OpDefinitions ops;
  for (const mb_op_definition* each : list_of(raw.ops, raw.op_count)) {
    const auto op = std::make_shared<OpDefinition>(read_op(plugin.name, read_sized(each)));
    if (!ops.emplace(op->name, op).second) fail("it defines the op {} twice", op->name);
  }
  for (const mb_architecture* each : std::span(raw.architectures, raw.architecture_count)) {
    plugin.architectures.emplace_back(read_architecture(plugin, read_sized(each))).ops = ops;
  }
  return plugin;
}

}  // namespace

Registry::Registry(const std::vector<std::string>& paths) {
  for (const std::string& path : paths) search(path);
  for (const std::string& path : split(environment("MBRIDGE_PLUGIN_PATH").value_or(""), ':')) {
    if (!path.empty()) search(path);
  }
  search(installed_plugin_folder());
}

void Registry::search(const Path& path) {
  try {
    if (!fs::is_directory(path)) return load(path);
    for (const std::string& name : list_folder(path)) {
      if (name.ends_with(".so")) search(path / name);
    }
  } catch (const std::exception& error) {
    report(path, error.what());
  }
}

void Registry::load(const Path& file) {
  if (!fs::exists(file)) fail("it does not exist");
  if (std::find(seen_.begin(), seen_.end(), fs::canonical(file)) != seen_.end()) return;
  seen_.push_back(fs::canonical(file));
  Plugin plugin = read_plugin(file);
  for (const Plugin& other : plugins_) {
    if (other.name == plugin.name)
      fail("it is a duplicate of the plugin {}, already loaded from {}", other.name, other.file);
  }
  std::erase_if(plugin.architectures, [&](const Architecture& architecture) {
    const Architecture* other = find(architecture.model_type);
    if (other != nullptr)
      report(file, fmt::format("its {} is a duplicate of the one in {}", other->model_type, other->plugin_file));
    return other != nullptr;
  });
  if (!plugin.architectures.empty()) plugins_.push_back(std::move(plugin));
}

void Registry::report(const Path& file, const std::string& message) {
  problems_.push_back({file.string(), message});
  log::warning("skipping the plugin {}: {}", file.string(), message);
}

std::vector<const Architecture*> Registry::architectures() const {
  std::vector<const Architecture*> all;
  for (const Plugin& plugin : plugins_) {
    for (const Architecture& architecture : plugin.architectures) all.push_back(&architecture);
  }
  return all;
}

const Architecture* Registry::find(const std::string& model_type) const {
  for (const Architecture* architecture : architectures()) {
    if (architecture->model_type == model_type) return architecture;
  }
  return nullptr;
}

OpDefinitions Registry::ops() const {
  OpDefinitions all;
  for (const Architecture* each : architectures()) all.insert(each->ops.begin(), each->ops.end());
  return all;
}

std::string Registry::known_types() const {
  std::vector<std::string> types;
  for (const Architecture* architecture : architectures()) types.push_back(architecture->model_type);
  return types.empty() ? "none" : list_some(types, types.size());
}

}  // namespace mbridge
