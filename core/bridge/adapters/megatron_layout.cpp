#include "core/bridge/adapters/megatron_layout.hpp"

namespace mbridge {
namespace {

FactorPair bridge_pair(const std::string& part, std::string target, int64_t rows) {
  const std::string stem = part.empty() ? ".adapter." : ".adapter.adapter_" + part + ".";
  return {stem + "linear_out.weight", stem + "linear_in.weight", stem + "weight_magnitude", std::move(target), rows};
}

int64_t share_of_rows(int64_t rows, int64_t shares, const std::string& name) {
  if (rows % shares != 0) fail("{} has {} rows, which cannot be cut into {} equal parts", name, rows, shares);
  return rows / shares;
}

std::vector<FactorPair> attention_parts(const Projections& model, size_t parameter) {
  std::map<uint32_t, std::vector<Band>> by_tensor;
  for (const Band& band : model.of_parameter(parameter)) by_tensor[band.tensor].push_back(band);
  std::vector<FactorPair> pairs;
  if (by_tensor.size() != 3) {
    fail("{} is not three Hugging Face projections, so it has no canonical adapter",
         model.description().parameters()[parameter].name);
  }
  for (const auto& [tensor, bands] : by_tensor) {
    const std::string part(1, "qkv"[pairs.size()]);
    FactorPair& pair = pairs.emplace_back(bridge_pair(part, "linear_" + part, model.outputs(bands[0])));
    for (const Band& band : bands) pair.runs.push_back({band.row, band.rows, band.hf_row, band.hf_row, band.hf_step});
  }
  return pairs;
}

// Megatron-Bridge takes each of gate and up for a gated pair in turn, and so stores every rank's first half first.
std::vector<FactorPair> mlp_halves(const std::string& name, int64_t rows, bool gated, int64_t ranks) {
  const int64_t width = share_of_rows(rows, 2, name);
  const int64_t each = share_of_rows(width, ranks * (gated && ranks > 1 ? 2 : 1), name);
  std::vector<FactorPair> pairs;
  for (const std::string part : {"gate", "up"}) {
    const auto half = std::ssize(pairs);
    FactorPair& pair = pairs.emplace_back(bridge_pair(part, "linear_fc1_" + part, width));
    pair.depends_on_ranks = true;
    for (int64_t i = 0; i < width / each; ++i) {
      const int64_t row = gated ? half * width + i * each : (2 * i + half) * each;
      const int64_t stored = gated ? i % 2 * (width / 2) + i / 2 * each : i * each;
      pair.runs.push_back({row, each, stored, stored});
    }
  }
  return pairs;
}

}  // namespace

std::optional<AdapterLayout> layout_of(const Source& stored) {
  const auto holds = [&](std::string_view part) {
    return std::any_of(stored.tensors().begin(), stored.tensors().end(),
                       [&](const TensorInfo& tensor) { return tensor.name.find(part) != std::string::npos; });
  };
  if (holds(".adapter.adapter_")) return AdapterLayout::canonical;
  if (holds(".adapter.")) return AdapterLayout::fused;
  return holds(".lora_A.") ? std::optional(AdapterLayout::swift) : std::nullopt;
}

std::vector<FactorPair> pairs_of(const Projections& model, size_t parameter, AdapterLayout layout, bool is_dora,
                                 int64_t ranks) {
  const std::string& name = model.description().parameters()[parameter].name;
  const ParameterTraits& traits = model.description().traits[parameter];
  const Matrix matrix = *matrix_of(model.description(), parameter);
  const std::string leaf = leaf_of(module_of(name));
  if (layout == AdapterLayout::canonical && leaf == kFusedAttention) return attention_parts(model, parameter);
  if (layout == AdapterLayout::canonical && leaf == kFusedMlp && !matrix.has_experts)
    return mlp_halves(name, matrix.rows, traits.sections.size() == 2, ranks);

  const bool swift = layout == AdapterLayout::swift;
  FactorPair pair = swift ? FactorPair{".lora_B.default.weight", ".lora_A.default.weight", "", leaf, matrix.rows}
                          : bridge_pair("", leaf, matrix.rows);
  // Megatron-Bridge knows the sections of these two, and of no other matrix.
  const bool knows_sections = !swift && (leaf == kFusedMlp || module_of(name).ends_with("mixer.in_proj"));
  pair.left_has_sections = knows_sections && !traits.sections[0].name.empty();
  // Neither trainer divides an expert's adapter in this way.
  pair.depends_on_ranks = traits.sections.size() > 1 && !matrix.has_experts && (!knows_sections || is_dora);
  if (!pair.depends_on_ranks) ranks = 1;
  int64_t first = 0;
  for (const ParameterTraits::Section& section : traits.sections) {
    const int64_t each = share_of_rows(traits.sections.size() > 1 ? section.rows : matrix.rows, ranks, name);
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const int64_t row = first + rank * each;
      const int64_t by_rank = (rank * matrix.rows + first) / ranks;
      pair.runs.push_back({row, each, knows_sections ? row : by_rank, by_rank});
    }
    first += each * ranks;
  }
  return {pair};
}

std::string dora_obstacle(const Adapter& adapter, size_t parameter, int64_t ranks) {
  const Description& description = adapter.base.description;
  const std::string module = module_of(description.parameters()[parameter].name);
  const Matrix matrix = adapter.matrix(parameter);
  if (matrix.has_experts || leaf_of(module) == kRouter)
    return fmt::format("Megatron-Bridge has no DoRA for {}. Use merge-lora on the PEFT adapter.", module);
  if (ranks > 1 && description.traits[parameter].parallel_axis == 1) {
    return fmt::format(
        "at tensor-parallel size {}, Megatron-Bridge's DoRA normalises each rank's columns of {} apart and saves the "
        "magnitudes of one rank, so its checkpoint and PEFT's DoRA cannot stand for each other",
        ranks, module);
  }
  const bool has_bias = std::any_of(description.parameters().begin(), description.parameters().end(),
                                    [&](const TensorInfo& each) { return each.name == module + ".bias"; });
  if (has_bias && leaf_of(module) == kFusedAttention) {
    return fmt::format(
        "Megatron-Bridge's DoRA scales the bias of {} and PEFT's does not, so the two cannot stand for each other. A "
        "PEFT adapter can still be merged with merge-lora.",
        module);
  }
  return {};
}

}  // namespace mbridge
