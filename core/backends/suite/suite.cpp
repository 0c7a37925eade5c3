#include "core/backends/suite/suite.hpp"

#include <algorithm>
#include <cmath>
#include <fstream>

#include "core/backends/reference/reference.hpp"
#include "core/backends/suite/trial.hpp"
#include "core/base/error.hpp"

namespace mbridge::suite {
namespace {

// A case, run once on one back end, with a poisoned workspace of just the size that its ops ask for.
class Run {
 public:
  Run(Backend& backend, Case& settings)
      : backend_(backend), stream_(backend.make_stream()), trial(backend, *stream_, settings) {
    follow_recipe(settings, trial);
    for (const ops::Op& op : trial.all_ops()) include(backend.prepare(op));
    workspace_ = backend.allocate(plan.workspace_bytes, Memory::device);
    for (const ops::Op& op : trial.all_ops()) {
      const size_t bytes = backend.prepare(op).workspace_bytes;
      stream_->fill(workspace_.get(), 0xff, bytes);
      stream_->run(op, {workspace_.get(), bytes});
    }
    stream_->synchronize();
  }

  // The median of several runs, each after a large write that empties the cache and lets the host get ahead.
  double time(const std::vector<ops::Op>& pass) {
    if (pass.empty()) return 0;
    constexpr size_t flush_bytes = size_t{1} << 30, repeats = 15;
    const Buffer flush = backend_.allocate(flush_bytes, Memory::device);
    std::vector<std::unique_ptr<Event>> events;
    while (events.size() < 2 * repeats) events.push_back(backend_.make_event());
    for (size_t i = 0; i < repeats; ++i) {
      stream_->fill(flush.get(), 0, flush_bytes);
      stream_->record(*events[2 * i]);
      for (const ops::Op& op : pass) stream_->run(op, {workspace_.get(), plan.workspace_bytes});
      stream_->record(*events[2 * i + 1]);
    }
    events.back()->synchronize();
    std::vector<double> seconds(repeats);
    for (size_t i = 0; i < repeats; ++i) seconds[i] = events[2 * i + 1]->seconds_since(*events[2 * i]);
    std::sort(seconds.begin(), seconds.end());
    return seconds[repeats / 2];
  }

 private:
  void include(const OpPlan& more) {
    plan.workspace_bytes = std::max(plan.workspace_bytes, more.workspace_bytes);
    plan.kernels.insert(more.kernels.begin(), more.kernels.end());
  }

  Backend& backend_;
  std::unique_ptr<Stream> stream_;
  Buffer workspace_{nullptr, nullptr};

 public:
  Trial trial;
  OpPlan plan;
};

// What a result may differ by. Hopper's FP8 products keep fewer bits in their running sums than fp32 has.
double tolerance(const Case& settings, DType dtype) {
  if (dtype != DType::f32 && dtype != DType::bf16) return 0;
  const bool computed_in_bf16 =
      settings.dtype == DType::bf16 && settings.recipe != "adamw" && settings.recipe != "route";
  if (dtype == DType::bf16 || computed_in_bf16) return 1e-2;
  return settings.recipe == "fp8_linear" ? 1e-3 : 2e-5;
}

// The greater of the relative error in norm and half that of the worst element, over the whole buffer. So whatever
// the reference leaves poisoned, such as padding, must stay poisoned, and nothing else may.
double relative_error(const Trial::Slot& slot, std::vector<std::byte> found, std::vector<std::byte> expected) {
  const int64_t count = std::ssize(found) / size_of(slot.tensor.dtype);
  const Tensor found_values = Tensor::dense(found.data(), slot.tensor.dtype, 1, 1, count);
  const Tensor expected_values = Tensor::dense(expected.data(), slot.tensor.dtype, 1, 1, count);
  const double start = slot.start();
  double squares = 0, wrong_squares = 0, largest = 0, worst = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double got = reference::at(found_values, i), want = reference::at(expected_values, i);
    if (!std::isfinite(got) || !std::isfinite(want)) {
      if (got == want || (std::isnan(got) && std::isnan(want))) continue;
      return INFINITY;
    }
    squares += (want - start) * (want - start);
    wrong_squares += (got - want) * (got - want);
    largest = std::max(largest, std::abs(want - start));
    worst = std::max(worst, std::abs(got - want));
  }
  return worst == 0 ? 0 : std::max(std::sqrt(wrong_squares / squares), worst / (2 * largest));
}

void compare(Trial& trial, Trial& expected, const Case& settings, Outcome& outcome) {
  for (size_t i = 0; i < trial.slots().size(); ++i) {
    const Trial::Slot& slot = trial.slots()[i];
    if (!slot.is_result && !slot.is_input) continue;
    const double error = relative_error(slot, trial.download(slot), expected.download(expected.slots()[i]));
    const double allowed = slot.is_result ? tolerance(settings, slot.tensor.dtype) : 0;
    outcome.error = std::max(outcome.error, error);
    if (error <= allowed) continue;
    outcome.failure += fmt::format("{}{} is off by {:.2g}, where {:.2g} is allowed",
                                   outcome.failure.empty() ? "" : "; ", slot.name, error, allowed);
  }
}

// Files are named KIND.NAME.DTYPE.ROWSxHEADSxWIDTH.STEP. An input's values repeat to fill it; a result has every
// STEP-th value, and an accumulator what was added to it.
void dump(Trial& trial, const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  for (const Trial::Slot& slot : trial.slots()) {
    Tensor tensor = slot.tensor;
    const auto write = [&](const char* kind, const std::vector<float>& values, int64_t step) {
      const auto path = folder / fmt::format("{}.{}.{}.{}x{}x{}.{}", kind, slot.name, name_of(tensor.dtype),
                                             tensor.rows, tensor.heads, tensor.width, step);
      std::ofstream file(path, std::ios::binary);
      file.write(reinterpret_cast<const char*>(values.data()), std::ssize(values) * 4);
      if (!file.flush()) fail_errno("cannot write {}", path.string());
    };
    if (slot.is_input) write("input", slot.initial, 1);
    if (!slot.is_result) continue;
    auto bytes = trial.download(slot);
    tensor.data = bytes.data();
    const int64_t step = tensor.count() / 500'000 | 1, row = tensor.heads * tensor.width;
    const double start = slot.start();
    std::vector<float> values;
    for (int64_t i = 0; i < tensor.count(); i += step) {
      values.push_back(static_cast<float>(reference::at(tensor, i / row, i % row) - start));
    }
    write("result", values, step);
  }
}

}  // namespace

Outcome run_case(Backend& backend, const std::string& text, const Options& options) {
  Case settings(text);
  if (options.plugin_ops.contains(settings.recipe)) settings.plugin_op = options.plugin_ops.at(settings.recipe);
  Case unread = settings;
  Outcome outcome;
  try {
    Run run(backend, settings);
    outcome.plan = run.plan;
    if (options.expected != nullptr) {
      compare(run.trial, *options.expected, settings, outcome);
    } else if (options.compare) {
      const auto reference = reference::make_backend();
      Run expected(*reference, unread);
      compare(run.trial, expected.trial, settings, outcome);
    }
    if (!options.dump.empty()) dump(run.trial, options.dump);
    if (options.time) {
      outcome.forward_seconds = run.time(run.trial.forward);
      outcome.backward_seconds = run.time(run.trial.backward);
    }
  } catch (const UsageError&) {
    throw;
  } catch (const Error& error) {
    outcome.failure = error.what();
  }
  return outcome;
}

}  // namespace mbridge::suite
