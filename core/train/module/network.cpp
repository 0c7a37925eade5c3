#include "core/train/module/network.hpp"

#include "core/base/interrupt.hpp"
#include "core/base/threads.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/settings.hpp"
#include "core/bridge/tensor_audit.hpp"
#include "core/parallel/layout.hpp"
#include "core/train/computed_source.hpp"

namespace mbridge::module {
namespace {

// transformers builds no such layers.
ModelConfig without_mtp(ModelConfig config) {
  config.drop_mtp();
  return config;
}

Description describe(const ModelConfig& config, const std::vector<TensorInfo>& tensors) {
  require_language_model(config, "the PyTorch module");
  train::ComputedSource names;
  for (const TensorInfo& tensor : tensors) names.add(tensor, nullptr);
  Description description = config.architecture->describe(config.settings, form_chooser({}, &names, {}));
  TensorAudit audit(names);
  for (const TensorInfo& tensor : description.hf_tensors()) audit.expect(tensor.name, tensor.shape);
  for (const std::string& name : description.derived) {
    if (const auto found = names.find(name)) audit.account_for(*found);
  }
  audit.conclude("the module", fmt::format("the {} model of its config", config.architecture->model_type), "");
  for (size_t i = 0; i < description.traits.size(); ++i) {
    if (description.traits[i].offset == 0) continue;
    fail(
        "a {} model cannot share its weights with a module, as Megatron stores {} with an offset. Use `mbridge train`.",
        config.architecture->model_type, description.parameters()[i].name);
  }
  return description;
}

graph::Placement place(const graph::Graph& graph, int experts, const parallel::Rank& rank) {
  if (experts > 1 && std::ranges::none_of(graph.parameters, &graph::Parameter::has_experts))
    throw UsageError(fmt::format("EP={} needs a model with experts", experts));
  return parallel::Layout{.ranks = rank.size(), .expert = experts}.place(graph, rank.rank());
}

}  // namespace

Network::Network(ModelConfig given, const std::vector<TensorInfo>& whole, int expert_parallel_size,
                 const parallel::Rank& rank)
    : config(without_mtp(std::move(given))),
      description(describe(config, whole)),
      graph(*config.architecture, description),
      placement(place(graph, expert_parallel_size, rank)),
      shards(graph, placement, DType::bf16),
      tensors(link_tensors(description, shards)) {}

bool Network::is_in_body(size_t parameter) const {
  return graph.parameters[parameter].segments.size() > 1 ||
         parameter != static_cast<size_t>(graph.nodes.back().parameters[0]);
}

void Network::require_known(std::span<const int32_t> ids) const {
  const int64_t vocabulary = count_of(config.settings, "vocab_size");
  for (const int32_t id : ids) {
    if (id < 0 || id >= vocabulary) fail("the token id {} is outside the model's vocabulary of {}", id, vocabulary);
  }
}

void Network::read(const Model& checkpoint, const std::vector<Strided>& to) const {
  for (const TensorInfo& wanted : description.parameters()) {
    const auto found = checkpoint.parameters->find(wanted.name);
    if (!found || checkpoint.parameters->tensor(*found).shape != wanted.shape)
      fail("{} has no {} of the shape {}", checkpoint.checkpoint.name, wanted.name, to_string(wanted.shape));
  }
  checkpoint.require_equal_copies(kDefaultThreads);
  const MappedSource source(checkpoint.parameters, description.mapping, kHf);
  parallel_for(tensors.size(), kDefaultThreads, [&](size_t i, int /*worker*/) {
    throw_if_interrupted();
    source.read(source.find(tensors[i].name).value(), tensors[i].box, to[i]);
  });
  source.confirm_reads();
}

std::vector<live::Shard> Network::live_shards(const std::vector<Tensor>& values, bool is_on_device) const {
  std::vector<live::Shard> all;
  for (const Piece& run : shards.mapping->pieces) {
    const size_t i = run.views[graph::kWhole].tensor;
    const Strided shard = Strided::dense(static_cast<std::byte*>(values[i].data), values[i].dtype, shards[i].shape);
    all.push_back({graph.parameters[i].name,
                   graph.parameters[i].shape,
                   {run.views[graph::kWhole].origin, run.size},
                   shard.from(run.views[graph::kShards].origin),
                   is_on_device,
                   copies_of(graph.parameters[i], placement).index > 0});
  }
  return all;
}

}  // namespace mbridge::module
