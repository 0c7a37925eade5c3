#include <cmath>

#include "core/authoring/checks.hpp"
#include "core/authoring/isolation.hpp"
#include "core/authoring/probe.hpp"
#include "core/backends/open_backend.hpp"
#include "core/base/text.hpp"
#include "core/parallel/thread_transport.hpp"

namespace mbridge::authoring {
namespace {

constexpr double kTolerance = 1e-3;
constexpr parallel::Seconds kStall(120);

// Only under tensor parallelism does a plugin say how things are cut, so only there can a refusal be its fault.
std::optional<Finding> refusal(const Probe& probe, const parallel::Layout& layout) {
  try {
    for (int rank = 0; rank < layout.ranks; ++rank) probe.trainer(layout, rank, nullptr);
    return std::nullopt;
  } catch (const Error& error) {
    const std::string why = error.what();
    const bool is_indivisible = why.find("cannot share") != why.npos || why.find("do not make heads") != why.npos;
    if (layout.tensor == 1 || is_indivisible) return Finding{Status::skipped, why};
    return Finding{Status::failed, why + ". Is a parameter's Split wrong?"};
  }
}

struct Step {
  double loss = 0;
  Values gradients;
};

Step step_under(const Probe& probe, const parallel::Layout& layout) {
  Step result{.gradients = probe.zeros()};
  std::vector<std::unique_ptr<Backend>> backends(layout.ranks);
  for (auto& backend : backends) backend = open_backend("cpu", 0, 1);
  std::vector<std::unique_ptr<train::Trainer>> trainers(layout.ranks);
  parallel::run_on_threads(layout.ranks, kStall, [&](int rank, graph::Transport& transport) {
    try {
      trainers[rank] = probe.trainer(layout, rank, backends[rank].get());
      trainers[rank]->start(layout.ranks > 1 ? &transport : nullptr);
      const double loss = probe.step(*trainers[rank], result.gradients);
      if (rank == 0) result.loss = loss;
    } catch (const std::exception& error) {
      conclude({Status::failed, error.what()});  // the other ranks would wait for this one
    }
  });
  return result;
}

}  // namespace

Finding check_layout(const Subject& subject, const parallel::Layout& layout) {
  const Probe probe(subject);
  const Step alone = step_under(probe, {});
  if (const std::optional<Finding> refused = refusal(probe, layout)) return *refused;
  Step spread = step_under(probe, layout);

  double largest = std::abs(spread.loss - alone.loss) / std::max(alone.loss, 1.0), steepest = 0;
  if (largest > kTolerance) fail("the loss is {:.6g}, and {:.6g} on one rank", spread.loss, alone.loss);
  for (const std::vector<float>& gradient : alone.gradients) steepest = std::max(steepest, norm_of(gradient));
  std::vector<std::string> wrong;
  for (size_t i = alone.gradients.size(); i-- > 0;) {
    std::vector<float>& gap = spread.gradients[i];
    std::transform(gap.begin(), gap.end(), alone.gradients[i].begin(), gap.begin(), std::minus());
    // A gradient that should be zero is all rounding.
    const double error = norm_of(gap) / std::max({norm_of(alone.gradients[i]), 1e-4 * steepest, 1e-30});
    if (error > kTolerance)
      wrong.push_back(fmt::format("{} by {:.1f}%", probe.job.graph.parameters[i].name, 100 * error));
    largest = std::max(largest, error);
  }
  if (!wrong.empty()) fail("{} gradients differ from one rank's: {}", wrong.size(), list_some(wrong, 4));
  return {Status::passed, fmt::format("the loss and every gradient match, within {:.1e}", largest)};
}

}  // namespace mbridge::authoring
