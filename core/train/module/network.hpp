#pragma once

#include "core/parallel/ranks.hpp"
#include "core/train/live/live_model.hpp"
#include "core/train/module/links.hpp"
#include "core/train/module/runner.hpp"

namespace mbridge::module {

// A plugin's view of a model that another framework has built, and whose tensors have Hugging Face's names.
struct Network {
  // Fails, with the reason, unless the plugin computes exactly the model that has this config and these whole tensors.
  Network(ModelConfig config, const std::vector<TensorInfo>& tensors, int expert_parallel_size,
          const parallel::Rank& rank);

  // Whether the layers use the parameter, and not the head alone.
  bool is_in_body(size_t parameter) const;

  // Fails on a token that the model does not have.
  void require_known(std::span<const int32_t> ids) const;

  // This rank's part of each linked tensor, from a checkpoint of the same model.
  void read(const Model& checkpoint, const std::vector<Strided>& to) const;

  // The shards in memory, for a LiveModel.
  std::vector<live::Shard> live_shards(const std::vector<Tensor>& values, bool is_on_device) const;

  const ModelConfig config;
  const Description description;
  const graph::Graph graph;
  const graph::Placement placement;
  const graph::Shards shards;  // in BF16, but for those that are always fp32
  const std::vector<LinkedTensor> tensors;
};

}  // namespace mbridge::module
