#include "core/bridge/adapters/adapter.hpp"

#include <malloc.h>

#include "core/bridge/adapters/base_check.hpp"
#include "core/bridge/adapters/fitting.hpp"
#include "core/bridge/adapters/megatron_layout.hpp"
#include "core/bridge/adapters/projections.hpp"
#include "core/bridge/megatron_keys.hpp"
#include "core/bridge/megatron_names.hpp"

namespace mbridge {
namespace {

constexpr const char* kTiedSetting = "share_embeddings_and_output_weights";
constexpr const char* kTiedKey = "tie_word_embeddings";

Model untied(Model model) {
  model.hf[kTiedKey] = model.raw_settings[kTiedSetting] = model.settings[kTiedSetting] = false;
  // Servers go by the text model's own key.
  if (member(model.hf, "text_config").contains(kTiedKey)) model.hf["text_config"][kTiedKey] = false;
  model.description = describe_with(model, model.description.forms);
  if (model.unfilled.contains(std::string(kEmbedding))) model.unfilled.emplace(kHead);
  if (!model.parameters) return model;
  const auto mapping = std::make_shared<Mapping>();
  mapping->tensors[kStored].assign(model.parameters->tensors().begin(), model.parameters->tensors().end());
  mapping->tensors[kParameters] = model.description.parameters();
  for (size_t i = 0; i < model.description.parameters().size(); ++i) {
    const TensorInfo& parameter = model.description.parameters()[i];
    const size_t tied = model.parameters->find(parameter.name == kHead ? kEmbedding : parameter.name).value();
    const int rank = parameter.shape.rank();
    const Dims origin = Dims::filled(rank, 0);
    mapping->pieces.push_back({parameter.shape, {View::trailing(tied, origin, rank), View::trailing(i, origin, rank)}});
  }
  model.parameters = std::make_shared<MappedSource>(model.parameters, mapping, kParameters);
  return model;
}

void sort_updates(Adapter& adapter) {
  for (size_t i = 0; i < adapter.updates.size(); ++i) {
    std::vector<Update>& updates = adapter.updates[i];
    updates.shrink_to_fit();
    std::sort(updates.begin(), updates.end(),
              [](const Update& a, const Update& b) { return std::tie(a.expert, a.row) < std::tie(b.expert, b.row); });
    const auto overlap = [](const Update& a, const Update& b) { return a.expert == b.expert && a.end() > b.row; };
    if (std::adjacent_find(updates.begin(), updates.end(), overlap) != updates.end())
      fail("{} adapts {} twice", adapter.checkpoint.name, adapter.base.description.parameters()[i].name);
  }
  if (std::all_of(adapter.updates.begin(), adapter.updates.end(), [](const auto& each) { return each.empty(); }))
    fail("{} holds no LoRA factors", adapter.checkpoint.name);
}

}  // namespace

std::optional<Matrix> matrix_of(const Description& description, size_t parameter) {
  const TensorInfo& tensor = description.parameters()[parameter];
  const int row_axis = description.traits[parameter].row_axis();
  if (tensor.shape.rank() != row_axis + 2 || !tensor.name.ends_with(".weight")) return std::nullopt;
  return Matrix{row_axis > 0 ? tensor.shape[0] : 1, tensor.shape[row_axis], tensor.shape.back(), row_axis > 0,
                tensor.name == kEmbedding};
}

size_t Adapter::parameter_named(std::string_view name) const {
  const std::vector<TensorInfo>& all = base.description.parameters();
  const auto found = std::find_if(all.begin(), all.end(), [&](const TensorInfo& each) { return each.name == name; });
  if (found == all.end()) fail("the {} plugin describes no {}", base.architecture->plugin_name, name);
  return found - all.begin();
}

std::span<const Update> Adapter::updates_within(size_t parameter, int64_t expert, int64_t row, int64_t rows) const {
  const std::vector<Update>& all = updates[parameter];
  const auto first = std::partition_point(all.begin(), all.end(), [&](const Update& each) {
    return each.expert < expert || (each.expert == expert && each.end() <= row);
  });
  return {first, std::partition_point(first, all.end(), [&](const Update& each) {
            return each.expert == expert && each.row < row + rows;
          })};
}

std::vector<SideFile> tokenizer_files_of(const Checkpoint& checkpoint) {
  const Path& folder = checkpoint.is_megatron ? checkpoint.hf_folder : checkpoint.folder;
  return folder.empty() ? std::vector<SideFile>() : find_side_files(folder, is_tokenizer_file);
}

void add_replacements(Adapter& adapter, Mapping mapping, bool keeps_tie) {
  mapping.tensors[kParameters] = adapter.base.description.parameters();
  for (const Piece& piece : mapping.pieces) adapter.replaced[piece.views[kParameters].tensor] = true;
  if (adapter.base_is_tied && keeps_tie && !adapter.replaced[adapter.parameter_named(kHead)]) {
    for (Piece piece : std::deque(mapping.pieces)) {
      uint32_t& parameter = piece.views[kParameters].tensor;
      if (parameter != adapter.parameter_named(kEmbedding)) continue;
      parameter = adapter.parameter_named(kHead);
      adapter.replaced[parameter] = true;
      mapping.pieces.push_back(piece);
    }
  }
  adapter.replacements = std::make_shared<MappedSource>(adapter.checkpoint.stored,
                                                        std::make_shared<Mapping>(std::move(mapping)), kParameters);
}

bool is_adapter(const Checkpoint& checkpoint) {
  return checkpoint.is_megatron ? layout_of(*checkpoint.stored).has_value() : checkpoint.format == kPeftFormat;
}

std::shared_ptr<Adapter> empty_adapter(Checkpoint checkpoint, const Model& base) {
  auto adapter = std::make_shared<Adapter>();
  adapter->checkpoint = std::move(checkpoint);
  adapter->identity = adapter->checkpoint.stored->identity();
  adapter->base_is_tied = truthy(member(base.settings, kTiedSetting));
  adapter->base = adapter->base_is_tied ? untied(base) : base;
  adapter->updates.resize(adapter->base.description.parameters().size());
  adapter->factors = std::make_shared<FactorReader>(adapter->checkpoint.stored);
  adapter->replaced.resize(adapter->updates.size());
  return adapter;
}

std::shared_ptr<const Adapter> open_adapter(Checkpoint checkpoint, const Model& base, const AdapterOptions& options) {
  if (!is_adapter(checkpoint)) fail("{} is a whole model, not an adapter: it holds no LoRA factors", checkpoint.name);
  if (checkpoint.format == "mp_rank")
    fail("{} has a file for each rank, and adapters are read only from torch_dist", checkpoint.name);
  if (options.alpha && !checkpoint.is_megatron)
    throw UsageError(fmt::format("--lora-alpha is for a Megatron adapter; {} has its own lora_alpha", checkpoint.name));
  require_plain_floats(*checkpoint.stored);
  require_fitted(base, checkpoint);

  const std::shared_ptr<Adapter> adapter = empty_adapter(std::move(checkpoint), base);
  FullTensors full = adapter->checkpoint.is_megatron ? read_megatron(*adapter, options) : read_peft(*adapter, options);
  sort_updates(*adapter);
  add_replacements(*adapter, std::move(full.replacements), full.keeps_tie);
  require_filled(*adapter);
  require_own_base(*adapter, base, full.copies, options);

  adapter->record["name"] = adapter->checkpoint.name;
  if (!adapter->checkpoint.commit.empty()) adapter->record["revision"] = adapter->checkpoint.commit;
  if (adapter->checkpoint.iteration) adapter->record["iteration"] = *adapter->checkpoint.iteration;
  adapter->identity += adapter->record.dump(-1, ' ', false, Json::error_handler_t::replace);
  // Matching an adapter of every expert took tens of megabytes, which the buffers of the job could not reuse.
  malloc_trim(0);
  return adapter;
}

}  // namespace mbridge
