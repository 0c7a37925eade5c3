#pragma once

#include <functional>

#include "mbridge/mapping.hpp"
#include "mbridge/own_op.hpp"
#include "mbridge/translation.hpp"

namespace mbridge::sdk {

using LoraTargets = std::vector<mb_lora_target>;

inline LoraTargets operator+(LoraTargets a, const LoraTargets& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

struct Architecture {
  const char* model_type;
  const char* hf_class;
  std::function<void(const Translation&)> translate;
  std::function<void(const Scope&)> describe;
  LoraTargets lora_targets;
};

// Turns architectures into the C structs, and their exceptions into failed calls. Keep it in a static variable:
//
//   const mb_plugin* mb_plugin_entry(const mb_host* host) {
//     static const Plugin plugin(host, "name", "1.0", {...});
//     return plugin.entry();
//   }
class Plugin {
 public:
  Plugin(const mb_host* host, const char* name, const char* version, const std::vector<Architecture>& architectures,
         std::vector<OwnOp> ops = {})
      : usable_(host->abi_major == MB_ABI_MAJOR && host->struct_size >= sizeof(mb_host)), ops_(std::move(ops)) {
    bindings_.reserve(architectures.size());
    for (const Architecture& architecture : architectures) {
      Binding& binding = bindings_.emplace_back(Binding{host, architecture, {}});
      const LoraTargets& targets = binding.architecture.lora_targets;
      binding.raw = {sizeof(mb_architecture),
                     architecture.model_type,
                     architecture.hf_class,
                     &binding,
                     translate,
                     describe,
                     static_cast<int32_t>(targets.size()),
                     targets.data()};
      pointers_.push_back(&binding.raw);
    }
    raw_ = {sizeof raw_, MB_ABI_MAJOR, name, version, static_cast<int32_t>(pointers_.size()), pointers_.data()};
    raw_.op_count = ops_.count();
    raw_.ops = ops_.list();
  }
  Plugin(const Plugin&) = delete;

  const mb_plugin* entry() const { return usable_ ? &raw_ : nullptr; }

 private:
  struct Binding {
    const mb_host* host;
    Architecture architecture;
    mb_architecture raw;
  };

  template <class Body>
  static void guarded(void* user, mb_call* call, const Body& body) noexcept {
    const Binding& binding = *static_cast<const Binding*>(user);
    try {
      body(binding);
    } catch (const std::exception& error) {
      binding.host->fail(call, error.what());
    }
  }

  static void translate(void* user, mb_call* call, int32_t to) {
    guarded(user, call, [&](const Binding& b) { b.architecture.translate(Translation(*b.host, call, to)); });
  }

  static void describe(void* user, mb_call* call) {
    guarded(user, call, [&](const Binding& b) { b.architecture.describe(Scope(*b.host, call)); });
  }

  bool usable_;
  detail::OwnOps ops_;
  std::vector<Binding> bindings_;
  std::vector<const mb_architecture*> pointers_;
  mb_plugin raw_{};
};

}  // namespace mbridge::sdk
