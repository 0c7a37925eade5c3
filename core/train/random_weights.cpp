#include "core/train/random_weights.hpp"

#include <cmath>
#include <numbers>

#include "core/bridge/settings.hpp"
#include "core/graph/device/ops.hpp"

namespace mbridge::train {
namespace {

using graph::Role;

// The standard normal's quantiles at the middles of equal shares. Looking one up is many times as fast as Box-Muller.
float normal_at(float share) {
  constexpr int kCount = 1 << 16;
  static const std::vector<float> quantiles = [] {
    std::vector<float> all(kCount);
    double x = 0;
    for (int i = kCount / 2; i < kCount; ++i) {
      for (int newton = 0; newton < 8; ++newton) {
        const double density = std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
        x += ((i + 0.5) / kCount - std::erfc(-x / std::numbers::sqrt2) / 2) / density;
      }
      all[kCount - 1 - i] = -(all[i] = static_cast<float>(x));
    }
    return all;
  }();
  return quantiles[static_cast<size_t>(share * kCount)];
}

// `shape` turns a uniform number from [0, 1) into an element.
template <class Shape>
void add_drawn(ComputedSource& source, const graph::Parameter& parameter, uint64_t seed, Shape shape) {
  for (const unsigned char letter : parameter.name) seed = (seed ^ letter) * 0x100000001b3;
  source.add_by_runs({parameter.name, parameter.shape, DType::f32},
                     [seed, shape](int64_t first, int64_t count, float* out) {
                       for (int64_t i = 0; i < count; ++i)
                         out[i] = static_cast<float>(shape(ops::rounding_noise(seed, false, first + i)));
                     });
}

auto constant(float value) {
  return [value](float /*uniform*/) { return value; };
}
auto normal(double deviation) {
  return [deviation](float uniform) { return deviation * normal_at(uniform); };
}
auto uniform_for(int64_t inputs) {
  return [bound = 1 / std::sqrt(static_cast<double>(inputs))](float uniform) { return (2 * uniform - 1) * bound; };
}

// The inverse of softplus, at a time step whose logarithm is uniform between those of 0.001 and 0.1.
double time_step_bias(float uniform) { return std::log(std::expm1(0.001 * std::pow(100.0, uniform))); }

}  // namespace

std::shared_ptr<const Source> random_parameters(const graph::Graph& graph, const ModelConfig& config, uint64_t seed) {
  const double deviation = config.settings.value("init_method_std", 0.02);
  // Each block that adds to the residual stream starts smaller. A hybrid model's layer has one block, and others two.
  const int64_t blocks =
      count_of(config.settings, "num_layers") * (truthy(member(config.settings, "hybrid_layer_pattern")) ? 1 : 2);
  const auto source = std::make_shared<ComputedSource>();
  int64_t taps = 1;
  for (const graph::Parameter& parameter : graph.parameters) {
    const auto add = [&](const auto& shape) { add_drawn(*source, parameter, seed, shape); };
    const bool ends_block = parameter.cut == graph::Parameter::Cut::columns;
    switch (parameter.role) {
      case Role::gain:
      case Role::skip: add(constant(1)); break;
      case Role::bias:
      case Role::offset:
      case Role::steering: add(constant(0)); break;
      case Role::a_log: add([](float uniform) { return std::log(1 + 15 * uniform); }); break;
      case Role::dt_bias: add(time_step_bias); break;
      // A filter's bias follows it, and has its bound.
      case Role::taps: add(uniform_for(parameter.columns() > 1 ? taps = parameter.columns() : taps)); break;
      default: add(normal(ends_block ? deviation / std::sqrt(static_cast<double>(blocks)) : deviation));
    }
  }
  return source;
}

void add_random_factor(ComputedSource& source, const graph::Parameter& factor, uint64_t seed) {
  if (factor.role == Role::left) return add_drawn(source, factor, seed, constant(0));
  add_drawn(source, factor, seed, uniform_for(factor.columns()));
}

}  // namespace mbridge::train
