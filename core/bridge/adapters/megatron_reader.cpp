#include <cmath>

#include "core/bridge/adapters/megatron_layout.hpp"
#include "core/bridge/adapters/megatron_record.hpp"
#include "core/bridge/megatron_keys.hpp"
#include "core/bridge/megatron_names.hpp"
#include "core/bridge/settings.hpp"

namespace mbridge {
namespace {

using Axes = Factor::Axes;

// One way in which a checkpoint may name a parameter.
struct Spelling {
  std::string key;
  int32_t layer = -1;  // on the key's first axis
  int64_t layers = 0;
};

std::vector<Spelling> keys_of(const Description& description, const Stacks& stacks, size_t parameter) {
  const ParameterTraits& traits = description.traits[parameter];
  std::vector<Spelling> keys;
  for (const std::string& spelling : spellings(description.parameters()[parameter], traits)) {
    const std::string name = traits.has(MB_EXPERTS) ? expert_key(spelling) : spelling;
    keys.push_back({full_name(description, name)});
    if (const std::optional<Stacks::Place> place = stacks.find(name))
      keys.push_back({place->key, static_cast<int32_t>(place->index), place->count});
  }
  return keys;
}

class MegatronReader {
 public:
  MegatronReader(Adapter& adapter, const AdapterOptions& options)
      : adapter_(adapter),
        options_(options),
        stored_(*adapter.checkpoint.stored),
        description_(adapter.base.description),
        model_(description_),
        stacks_(description_, count_of(adapter.base.settings, "num_layers")),
        audit_(stored_) {}

  FullTensors read() {
    read_settings();
    for (size_t i = 0; i < stored_.tensors().size(); ++i) {
      const std::string& key = stored_.tensor(i).name;
      if (key.find(kSwiftSavedModule) != std::string::npos) saved_modules_[replaced(key, kSwiftSavedModule, "")] = key;
      if (options_.model.drop_mtp && is_mtp(key)) audit_.account_for(i);
    }
    for (size_t i = 0; i < description_.parameters().size(); ++i) {
      for (const Spelling& spelling : keys_of(description_, stacks_, i)) {
        add_full_tensor(i, spelling);
        if (matrix_of(description_, i)) add_factors(i, spelling);
      }
    }
    audit_.conclude(
        adapter_.checkpoint.folder.string(),
        fmt::format("an adapter of the {} model of {}", adapter_.base.architecture->model_type, adapter_.base.origin),
        "Does the adapter belong to another base?");
    full_.keeps_tie = true;
    return std::move(full_);
  }

 private:
  void read_settings() {
    Json& record = adapter_.record = read_adapter_record(adapter_.checkpoint);
    if (options_.alpha) record["alpha"] = *options_.alpha;
    if (!record.contains("alpha") || !std::isfinite(record["alpha"].get<float>())) {
      fail(
          "{} does not record the adapter's alpha, which its tensors do not hold either. Restore its run_config.yaml, "
          "or pass --lora-alpha.",
          adapter_.checkpoint.folder.string());
    }
    layout_ = layout_of(stored_).value();
    adapter_.is_dora = record["type"] == "dora";
    adapter_.dropout = record.value("dropout", 0.0);
    adapter_.peft_layout = recorded_peft_layout(adapter_.checkpoint.provenance);
    ranks_ = record.contains("tp") ? count_of(record, "tp") : ranks_in_chunks();
  }

  // Both trainers cut the right factor of a row-parallel layer, and the left one of a column-parallel layer, by rank.
  int64_t ranks_in_chunks() const {
    size_t ranks = 0;
    for (size_t i = 0; i < stored_.tensors().size(); ++i) {
      const std::string& key = stored_.tensor(i).name;
      const bool swift = layout_ == AdapterLayout::swift;
      if (key.find(kExperts) != std::string::npos || (!swift && !key.ends_with("linear_in.weight"))) continue;
      std::set<std::pair<int64_t, int64_t>> corners;
      for (const Box& chunk : adapter_.checkpoint.stored->chunks_of(i)) {
        const int last = chunk.offset.rank() - 1;
        if (last > 0) corners.emplace(chunk.offset[last - 1], chunk.offset[last]);
      }
      ranks = std::max(ranks, corners.size());
    }
    return static_cast<int64_t>(std::max<size_t>(ranks, 1));
  }

  // Vocabularies are stored with their padding.
  Dims with_padding(Dims shape, int axis, size_t parameter, const std::string& key) const {
    const std::optional<size_t> found = stored_.find(key);
    if (found && description_.traits[parameter].has(MB_VOCABULARY) && stored_.tensor(*found).shape.rank() > axis)
      shape[axis] = std::max(shape[axis], stored_.tensor(*found).shape[axis]);
    return shape;
  }

  // A factor that all experts share may have no axis for them.
  std::optional<Factor> expect(const std::string& key, Dims shape, Axes axes, const Spelling& spelling,
                               const Matrix& matrix) {
    const std::optional<size_t> found = stored_.find(key);
    const int stacked = spelling.layer >= 0 ? 1 : 0;
    const bool per_expert =
        matrix.has_experts && (!found || stored_.tensor(*found).shape.rank() > shape.rank() + stacked);
    if (per_expert) shape = shape.with_leading(matrix.experts);
    if (stacked != 0) shape = shape.with_leading(spelling.layers);
    if ((!found && spelling.layer > 0) || !audit_.expect(key, shape)) return std::nullopt;
    return Factor{static_cast<uint32_t>(*found), axes, spelling.layer, per_expert ? 0 : -1};
  }

  void add_factors(size_t parameter, const Spelling& spelling) {
    for (FactorPair& pair : pairs_of(model_, parameter, layout_, adapter_.is_dora, ranks_)) {
      const std::optional<size_t> right = stored_.find(module_of(spelling.key) + pair.right);
      if (!right) continue;
      const Dims& shape = stored_.tensor(*right).shape;
      const Json& record = adapter_.record;
      const bool stated =
          record.contains("rank") && !(record.contains("normalize_moe_lora") && adapter_.matrix(parameter).has_experts);
      const int64_t rank = stated ? count_of(record, "rank") : shape.rank() < 2 ? 1 : shape[shape.rank() - 2];
      const std::string obstacle = adapter_.is_dora ? dora_obstacle(adapter_, parameter, ranks_) : "";
      if (!obstacle.empty()) pair.magnitude = kOwnMagnitude;
      if (!obstacle.empty() && !stored_.find(module_of(spelling.key) + pair.magnitude)) fail("{}", obstacle);
      add_pair(parameter, spelling, pair, std::max<int64_t>(rank, 1));
    }
  }

  void add_pair(size_t parameter, const Spelling& spelling, const FactorPair& pair, int64_t rank) {
    const Matrix matrix = adapter_.matrix(parameter);
    const std::string module = module_of(spelling.key);
    const auto right = expect(module + pair.right, {rank, matrix.columns}, Axes::rank_first, spelling, matrix);
    const Dims magnitudes =
        with_padding({matrix.is_embedding ? matrix.columns : pair.rows}, 0, parameter, module + pair.magnitude);
    const auto magnitude =
        adapter_.is_dora ? expect(module + pair.magnitude, magnitudes, Axes::vector, spelling, matrix) : Factor();
    const auto root = static_cast<double>(rank);
    const double scale =
        adapter_.record["alpha"].get<double>() / (adapter_.record.contains("rslora") ? std::sqrt(root) : root);

    int64_t first = 0;
    for (const auto& [rows, name] : pair.left_has_sections ? description_.traits[parameter].sections
                                                           : std::vector<ParameterTraits::Section>{{pair.rows, ""}}) {
      const std::string key = module + pair.left + (name.empty() ? "" : "." + name);
      const auto left = expect(key, with_padding({rows, rank}, 0, parameter, key), Axes::rank_last, spelling, matrix);
      for (const Run& run : pair.runs) {
        if (!left || !right || !magnitude || run.left_row < first || run.left_row >= first + rows) continue;
        add_for_each_expert(
            parameter,
            {0, static_cast<int32_t>(run.row), static_cast<int32_t>(run.rows), static_cast<int32_t>(rank), scale,
             left->from(0, run.left_row - first, run.step), *right, magnitude->from(0, run.magnitude_row, run.step)});
      }
      first += rows;
    }
  }

  void add_for_each_expert(size_t parameter, Update update) {
    for (const int64_t experts = adapter_.matrix(parameter).experts; update.expert < experts; ++update.expert) {
      for (Factor* factor : {&update.left, &update.right, &update.magnitude})
        factor->expert = factor->expert < 0 ? -1 : update.expert;
      adapter_.updates[parameter].push_back(update);
    }
  }

  void add_full_tensor(size_t parameter, const Spelling& spelling) {
    const ParameterTraits& traits = description_.traits[parameter];
    Box box = Box::whole(description_.parameters()[parameter].shape);
    const bool named = !traits.sections[0].name.empty();
    for (size_t i = 0; i < (named ? traits.sections.size() : 1); ++i) {
      std::string key = spelling.key + (named ? "." + traits.sections[i].name : "");
      if (named) box.size[traits.row_axis()] = traits.sections[i].rows;
      if (saved_modules_.contains(key)) key = saved_modules_[key];
      if (!stored_.find(key) && i == 0) return;
      const Dims shape =
          spelling.layer < 0 ? with_padding(box.size, 0, parameter, key) : box.size.with_leading(spelling.layers);
      if (!audit_.expect(key, shape)) return;
      if (is_swift_glu(key, traits))
        fail("{} was trained in full by ms-swift, which stores its rows in an order that depends on the ranks", key);
      Dims origin = Dims::filled(shape.rank(), 0);
      origin[0] = std::max(spelling.layer, 0);
      std::vector<TensorInfo>& keys = full_.replacements.tensors[kStored];
      const int rank = box.size.rank();
      full_.replacements.pieces.push_back(
          {box.size, {View::trailing(keys.size(), origin, rank), View::trailing(parameter, box.offset, rank)}});
      keys.push_back({key, shape});
      box.offset[traits.row_axis()] += box.size[traits.row_axis()];
    }
  }

  bool is_swift_glu(const std::string& key, const ParameterTraits& traits) const {
    return ranks_ > 1 && traits.sections.size() > 1 && leaf_of(module_of(key)) == leaf_of(kSwiftSavedModule);
  }

  Adapter& adapter_;
  const AdapterOptions& options_;
  const Source& stored_;
  const Description& description_;
  Projections model_;
  Stacks stacks_;
  TensorAudit audit_;
  AdapterLayout layout_ = AdapterLayout::fused;
  int64_t ranks_ = 1;
  std::map<std::string, std::string> saved_modules_;  // ms-swift's keys, by the usual ones
  FullTensors full_;
};

}  // namespace

FullTensors read_megatron(Adapter& adapter, const AdapterOptions& options) {
  return MegatronReader(adapter, options).read();
}

}  // namespace mbridge
