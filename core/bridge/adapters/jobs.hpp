#pragma once

#include "core/bridge/adapters/megatron_layout.hpp"
#include "core/bridge/conversion.hpp"
#include "core/bridge/iteration_files.hpp"
#include "core/bridge/parallel_sizes.hpp"

// What can be done with an adapter. As with other plans, what they are given must outlive them.
namespace mbridge {

// Whether the embedding and the head of a tied base are still equal under the adapter.
bool stays_tied(const Adapter& adapter, int threads);

// The base with the adapter merged in, ready for plan_export or plan_import. It is untied if its two ends now differ.
Model merged_model(Model base, const std::shared_ptr<const Adapter>& adapter, const AdapterOptions& options);

// Keeps an output from replacing the adapter's files.
void add_inputs(const Adapter& adapter, Output& output);

Output plan_adapter_import(const Model& base, const std::shared_ptr<const Adapter>& adapter, AdapterLayout layout,
                           const ParallelSizes& sizes, const ConversionOptions& options);

// The iteration of a run that trains the adapter. It holds any DoRA, even one that Megatron-Bridge cannot compute.
struct AdapterIteration {
  KeyPlan keys;
  std::shared_ptr<const Source> tensors;  // by key
  IterationFiles files;
};
AdapterIteration plan_trained_adapter(const Model& base, const std::shared_ptr<const Adapter>& adapter);

// The keys of an adapter for layers that exist already, and whose alpha is given. Another scale goes into the factors.
std::shared_ptr<const Source> live_adapter_keys(const Model& base, const std::shared_ptr<const Adapter>& adapter,
                                                AdapterLayout layout, const ParallelSizes& sizes, double alpha);

// What is not chosen is as it was imported, or else as vLLM and the current PEFT want it.
struct PeftChoices {
  std::optional<bool> fused_experts;
  std::optional<bool> swaps_expert_factors;
};
Output plan_adapter_export(const std::shared_ptr<const Adapter>& adapter, const PeftChoices& choices,
                           const ConversionOptions& options);

// A Megatron adapter's base, without weights: from the reference, or else from what the adapter carries.
Model describe_base(const Checkpoint& adapter, const ModelOptions& options, const Registry& registry);

// The folder that a Megatron adapter names as its base, if it is still there and cannot be mistaken for another.
std::optional<Path> recorded_base(const Checkpoint& adapter);

// Its settings and targets, from headers and without a base.
Json summarise_adapter(const Checkpoint& adapter);

}  // namespace mbridge
