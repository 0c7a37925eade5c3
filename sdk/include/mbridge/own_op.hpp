#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "mbridge/tensor.hpp"

// An op that a plugin computes itself. abi.h says what a run holds. Its functions report errors by throwing.
namespace mbridge::sdk {

struct OwnOp {
  const char* name;  // the plugin's name, a dot, and its own
  int32_t inputs;
  std::vector<int32_t> parameter_starts;
  void (*sizes)(const mb_run& run, mb_op_sizes& sizes);
  std::vector<mb_kernel> kernels;
  std::vector<const char*> cases;
};

inline double option(const mb_run& run, const std::string& name) {
  for (int32_t i = 0; i < run.option_count; ++i) {
    if (run.options[i].name == name && run.options[i].count == 1) return run.options[i].values[0];
  }
  throw std::runtime_error("it needs the option " + name);
}

// Calls task(index, thread) for each index below `count`, on the host's threads. A task must not throw.
template <class Task>
void parallel(const mb_run& run, int64_t count, Task task) {
  const auto call = [](void* data, int64_t index, int32_t thread) { (*static_cast<Task*>(data))(index, thread); };
  run.parallel(&run, count, call, &task);
}

namespace detail {

template <class Body>
const char* message_of(const Body& body) noexcept {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

// Keeps the C structs of some ops.
class OwnOps {
 public:
  explicit OwnOps(std::vector<OwnOp> ops) : bindings_(ops.size()) {
    for (size_t i = 0; i < ops.size(); ++i) {
      auto& [op, kernels, raw] = bindings_[i];
      op = std::move(ops[i]);
      for (const mb_kernel& each : op.kernels) kernels.push_back(&each);
      raw = {sizeof raw,
             op.name,
             &op,
             op.inputs,
             count(op.parameter_starts),
             op.parameter_starts.data(),
             sizes,
             count(kernels),
             kernels.data(),
             count(op.cases),
             op.cases.data()};
      pointers_.push_back(&raw);
    }
  }
  OwnOps(const OwnOps&) = delete;

  int32_t count() const { return count(pointers_); }
  const mb_op_definition* const* list() const { return pointers_.data(); }

 private:
  struct Binding {
    OwnOp op;
    std::vector<const mb_kernel*> kernels;
    mb_op_definition raw;
  };

  template <class T>
  static int32_t count(const std::vector<T>& items) {
    return static_cast<int32_t>(items.size());
  }

  static const char* sizes(void* user, const mb_run* run, mb_op_sizes* found) {
    return message_of([&] { static_cast<const OwnOp*>(user)->sizes(*run, *found); });
  }

  std::vector<Binding> bindings_;
  std::vector<const mb_op_definition*> pointers_;
};

inline size_t no_workspace(const mb_run& /*run*/) { return 0; }

}  // namespace detail

// kWorkspace gives bytes, and must not throw.
template <void (*kRun)(const mb_run&), size_t (*kWorkspace)(const mb_run&) = detail::no_workspace>
mb_kernel kernel(int32_t device) {
  return {sizeof(mb_kernel), device, [](void* /*user*/, const mb_run* run) { return kWorkspace(*run); },
          [](void* /*user*/, const mb_run* run) { return detail::message_of([&] { kRun(*run); }); }};
}

}  // namespace mbridge::sdk
