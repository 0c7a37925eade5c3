#include <cmath>

#include "core/authoring/checks.hpp"
#include "core/authoring/held_routing.hpp"
#include "core/authoring/probe.hpp"
#include "core/backends/open_backend.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"

namespace mbridge::authoring {
namespace {

constexpr double kTolerance = 0.01;     // as a share of the norm of a parameter's gradient
constexpr double kChangeOfLoss = 1e-3;  // that the first step aims at
constexpr double kRounding = 5e-8;      // of the loss, as a share of it
constexpr int kRandomDirections = 3;

// Compares a parameter's gradient with the loss's slope along a few directions. The gradient's own shows a wrong scale,
// and random ones show what it lacks. Along each, the slope is about as large as the gradient's norm.
class Differences {
 public:
  explicit Differences(const Subject& subject)
      : probe(subject),
        backend_(open_backend("cpu", 0, subject.elements() < 1'000'000 ? 1 : 0)),
        trainer_(probe.trainer({}, 0, &backend_)),
        gradients_(probe.zeros()) {
    trainer_->start(nullptr);
    rounding_ = kRounding * std::max(probe.step(*trainer_, gradients_), 1.0);
  }

  struct Verdict {
    double error = 0;  // as a share of the gradient's norm, or of the slope if that is larger
    bool agrees = true;
    bool is_resolved = true;  // otherwise rounding would hide an error of a tenth
  };

  Verdict judge(size_t parameter) {
    const std::vector<float>& gradient = gradients_[parameter];
    const double norm = norm_of(gradient);
    const double typical = norm_of(probe.weights[parameter]) / std::sqrt(static_cast<double>(gradient.size()));
    const double first_step = std::min(kChangeOfLoss / std::max(norm, 1e-30), 0.05 * typical);
    Verdict verdict{.is_resolved = rounding_ / first_step < 0.1 * norm};
    std::vector<float> direction(gradient.size());
    for (int k = norm > 0 ? 0 : 1; k <= kRandomDirections && verdict.agrees; ++k) {
      double expected = 0;
      for (int64_t i = 0; i < std::ssize(direction); ++i) {
        const float random = noise(parameter << 8 | k, i) * std::sqrt(3.0F);
        direction[i] = k == 0 ? static_cast<float>(gradient[i] / norm) : random;
        expected += double{direction[i]} * gradient[i];
      }
      // A sharp bend may need shorter steps, which are tried for as long as rounding lets them say anything.
      double least = INFINITY, step = first_step;
      do {
        const double found = slope(parameter, direction, step), gap = std::abs(found - expected);
        least = std::min(least, gap / std::max({norm, std::abs(found), 1e-30}));
        verdict.agrees = gap <= kTolerance * norm + rounding_ / step;
        step /= 3;
      } while (!verdict.agrees && rounding_ / step < kTolerance * norm);
      verdict.error = std::max(verdict.error, least);
    }
    load(parameter);
    return verdict;
  }

  Probe probe;

 private:
  double slope(size_t parameter, const std::vector<float>& direction, double step) {
    std::vector<float>& weights = probe.weights[parameter];
    const std::vector<float> start = weights;
    const auto loss_at = [&](double distance) {
      for (size_t i = 0; i < weights.size(); ++i) weights[i] = static_cast<float>(start[i] + distance * direction[i]);
      load(parameter);
      backend_.begin_pass();
      return probe.loss(*trainer_);
    };
    const double rise = loss_at(step) - loss_at(-step);
    weights = start;
    return rise / (2 * step);
  }

  void load(size_t parameter) {
    trainer_->weights.load(graph::State::value, probe.job.values, [&](size_t each) { return each == parameter; });
  }

  HeldRouting backend_;
  std::unique_ptr<train::Trainer> trainer_;
  Values gradients_;
  double rounding_ = 0;
};

}  // namespace

Finding check_gradients(const Subject& subject) {
  Differences differences(subject);
  const std::vector<graph::Parameter>& parameters = differences.probe.job.graph.parameters;
  std::vector<std::string> wrong, faint;
  size_t agreeing = 0;
  double largest = 0;
  // A fault spoils the gradients of all that comes before it, so the last parameters to be used are named first.
  for (size_t i = parameters.size(); i-- > 0;) {
    if (!parameters[i].trainable) continue;
    const Differences::Verdict verdict = differences.judge(i);
    log::debug("{}: off by {:.2g}", parameters[i].name, verdict.error);
    if (!verdict.agrees) {
      wrong.push_back(fmt::format("{} by {:.0f}%", parameters[i].name, 100 * verdict.error));
    } else if (!verdict.is_resolved) {
      faint.push_back(parameters[i].name);
    } else {
      ++agreeing;
      largest = std::max(largest, verdict.error);
    }
  }
  if (!wrong.empty())
    fail("{} differ from finite differences; from the end of the model: {}", wrong.size(), list_some(wrong, 4));
  if (agreeing == 0) fail("no parameter moves the loss");
  std::string detail =
      fmt::format("those of {} parameters match finite differences in fp32, within {:.2g}%", agreeing, 100 * largest);
  if (!faint.empty()) detail += fmt::format("; too near zero to judge are those of {}", list_some(faint, 4));
  return {Status::passed, detail};
}

}  // namespace mbridge::authoring
