#include "core/bridge/rank_files.hpp"

#include "core/base/text.hpp"
#include "core/bridge/common_state.hpp"
#include "core/bridge/megatron_keys.hpp"
#include "core/bridge/megatron_names.hpp"
#include "core/bridge/saved_arguments.hpp"
#include "core/bridge/settings.hpp"

namespace mbridge {
namespace {

constexpr std::string_view kRankPrefix = "mp_rank_";
constexpr const char* kRankFile = "model_optim_rng.pt";

// One rank's tensor, before its layer and expert have their global numbers.
struct Local {
  int64_t tensor_rank = 0;
  int64_t expert_rank = 0;
  std::pair<int64_t, int64_t> stage;  // virtual stage, then pipeline rank: the order of the layers
  std::string name;
};

// The names of models from before Megatron-Core.
std::string modern_name(std::string name) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 11> kRenamed{{
      {"word_embeddings_for_head.", "output_layer."},
      {"language_model.encoder.final_norm.", "decoder.final_layernorm."},
      {"language_model.encoder.", "decoder."},
      {"language_model.", ""},
      {".input_norm.", ".input_layernorm."},
      {".post_attention_norm.", ".pre_mlp_layernorm."},
      {".post_attention_layernorm.", ".pre_mlp_layernorm."},
      {".query_key_value.", ".linear_qkv."},
      {".self_attention.dense.", ".self_attention.linear_proj."},
      {".dense_h_to_4h.", ".linear_fc1."},
      {".dense_4h_to_h.", ".linear_fc2."},
  }};
  for (const auto& [from, to] : kRenamed) name = replaced(name, from, to);
  return name;
}

Local parse_local(const std::string& stored_name, bool pipelined) {
  const size_t slash = stored_name.find('/');
  const size_t dot = stored_name.find('.', slash);
  std::vector<int64_t> ranks;
  for (const std::string& part :
       split(std::string_view(stored_name).substr(kRankPrefix.size(), slash - kRankPrefix.size()), '_')) {
    ranks.push_back(parse_integer(part).value_or(-1));
    if (ranks.back() < 0 || ranks.back() > INT32_MAX)
      fail("{} is not named as Megatron names a rank's folder", stored_name.substr(0, slash));
  }
  if (!pipelined) ranks.insert(ranks.begin() + 1, 0);
  ranks.resize(3);
  const size_t digits = slash + std::string_view("/model").size();
  const int64_t virtual_stage = parse_integer(std::string_view(stored_name).substr(digits, dot - digits)).value_or(0);
  return {ranks[0], ranks[2], {virtual_stage, ranks[1]}, modern_name(stored_name.substr(dot + 1))};
}

// Takes the local expert's number out of "experts.local_experts.J.linear_fc1.weight" or "experts.linear_fc1.weightJ".
std::optional<int64_t> take_expert(std::string& name) {
  constexpr std::string_view kSequential = "local_experts.";
  if (name.find(kExperts) == std::string::npos) return std::nullopt;
  const size_t sequential = name.find(kSequential);
  const size_t begin =
      sequential != std::string::npos ? sequential + kSequential.size() : name.find_last_not_of("0123456789") + 1;
  const size_t end = std::min(name.find('.', begin), name.size());
  const std::optional<int64_t> expert = parse_integer(std::string_view(name).substr(begin, end - begin));
  if (!expert || *expert < 0 || *expert > INT32_MAX || name.find("linear_fc") == std::string::npos) return std::nullopt;
  sequential != std::string::npos ? name.erase(sequential, end + 1 - sequential) : name.erase(begin);
  return expert;
}

}  // namespace

RankFiles open_rank_files(const Path& iteration) {
  RankFiles files{std::make_shared<TorchFiles>(), {}};
  for (const std::string& folder : list_folder(iteration)) {
    if (!folder.starts_with(kRankPrefix)) continue;
    const Path path = iteration / folder / kRankFile;
    if (files.saved.origin.empty())
      files.saved =
          settings_from_arguments(read_saved_arguments(InputFile(path)), "the arguments saved in " + path.string());
    files.stored->add_file(path, [&](const std::string& keys) -> std::optional<std::string> {
      const bool in_model = keys.starts_with("model") && keys.find_first_not_of("0123456789", 5) == keys.find('.');
      if (!in_model || keys.find('.') == std::string::npos || keys.find("_extra_state") != std::string::npos)
        return std::nullopt;
      return fmt::format("{}/{}", folder, keys);
    });
  }
  return files;
}

RankShards::RankShards(const Source& stored, const SavedSettings& saved)
    : stored_(stored),
      tensor_ranks_(saved.parallel_size("tensor_model_parallel_size")),
      ran_tied_(member(saved.values, "share_embeddings_and_output_weights") == true) {
  const bool pipelined = saved.parallel_size("pipeline_model_parallel_size") > 1;
  std::map<std::pair<int64_t, int64_t>, int64_t> first_layers;  // at first, each stage's count
  int64_t local_experts = 0;
  for (const TensorInfo& tensor : stored.tensors()) {
    Local local = parse_local(tensor.name, pipelined);
    int64_t& count = first_layers[local.stage];
    if (const auto parts = split_layer(local.name)) count = std::max(count, parts->layer + 1);
    local_experts = std::max(local_experts, take_expert(local.name).value_or(-1) + 1);
  }
  int64_t before = 0;
  for (auto& [stage, layers] : first_layers) before += std::exchange(layers, before);

  for (size_t i = 0; i < stored.tensors().size(); ++i) {
    Local local = parse_local(stored.tensor(i).name, pipelined);
    if (const auto parts = split_layer(local.name))
      local.name = fmt::format("{}{}.{}", kLayers, first_layers[local.stage] + parts->layer, parts->rest);
    const std::optional<int64_t> local_expert = take_expert(local.name);
    const int64_t expert = local_expert ? local.expert_rank * local_experts + *local_expert : 0;
    shards_[local.name][expert].push_back({i, local.tensor_rank, expert});
  }
}

int64_t RankShards::vocabulary_rows() const {
  const auto found = shards_.find(std::string(kEmbedding));
  return found == shards_.end() ? 0 : stored_.tensor(found->second.begin()->second[0].tensor).shape[0] * tensor_ranks_;
}

// How a parameter was cut follows from the shards' shape, which covers every layer spec and expert layout.
void RankShards::match_expert(size_t parameter, const Description& description, const std::vector<Shard>& shards,
                              Mapping& mapping, TensorAudit& audit) const {
  const ParameterTraits& traits = description.traits[parameter];
  const TensorInfo& whole = description.parameters()[parameter];
  const int leading = traits.row_axis();
  Dims shape = leading > 0 ? whole.shape.without_leading() : whole.shape;
  const int64_t real_rows = shape[0];
  if (traits.has(MB_VOCABULARY)) shape[0] = std::max(real_rows, vocabulary_rows());
  const Dims local = stored_.tensor(shards[0].tensor).shape;
  const int axis = shape.rank() > 1 && local[0] == shape[0] ? 1 : 0;
  const int64_t parts = local[axis] > 0 ? std::max<int64_t>(shape[axis] / local[axis], 1) : 1;
  Dims expected = shape;
  expected[axis] = shape[axis] % parts == 0 ? shape[axis] / parts : shape[axis];

  for (int64_t part = 0; part < std::min(parts, tensor_ranks_ + 1); ++part) {
    const auto shard =
        std::find_if(shards.begin(), shards.end(), [&](const Shard& each) { return each.tensor_rank % parts == part; });
    if (shard == shards.end()) return audit.missing(fmt::format("tensor rank {}'s part of {}", part, whole.name));
    if (stored_.tensor(shard->tensor).shape != expected) return audit.misshapen(shard->tensor, expected);
    mapping.tensors[kStored].push_back(stored_.tensor(shard->tensor));

    // A rank holds its slice of each section, one after the other.
    Dims local_origin = Dims::filled(shape.rank(), 0);
    int64_t section_start = 0;
    for (const ParameterTraits::Section& section : traits.sections) {
      Box box{Dims::filled(shape.rank(), 0), expected};
      if (axis == 0 && !traits.has(MB_VOCABULARY) && section.rows % parts != 0)
        return audit.misshapen(shard->tensor, shape);
      if (!traits.has(MB_VOCABULARY)) box.size[0] = axis == 0 ? section.rows / parts : section.rows;
      box.offset[0] = section_start;
      box.offset[axis] += part * box.size[axis];
      box.size[0] = std::min(box.size[0], real_rows - box.offset[0]);
      if (box.size[0] <= 0) continue;  // all padding
      const Dims origin = leading > 0 ? box.offset.with_leading(shard->expert) : box.offset;
      mapping.pieces.push_back({box.size,
                                {View::trailing(mapping.tensors[kStored].size() - 1, local_origin, shape.rank()),
                                 View::trailing(parameter, origin, shape.rank())}});
      local_origin[0] += box.size[0];
      section_start += section.rows;
    }
  }
}

std::shared_ptr<Mapping> RankShards::match(const Description& description, bool drop_mtp, TensorAudit& audit) const {
  auto mapping = std::make_shared<Mapping>();
  mapping->tensors[kParameters] = description.parameters();
  const auto account_for = [&](const std::vector<Shard>& shards) {
    for (const Shard& shard : shards) audit.account_for(shard.tensor);
  };
  bool has_head = false;
  for (size_t i = 0; i < description.parameters().size(); ++i) {
    const TensorInfo& parameter = description.parameters()[i];
    has_head |= parameter.name == kHead;
    const std::vector<std::string> names = spellings(parameter, description.traits[i]);
    const auto name =
        std::find_if(names.begin(), names.end(), [&](const std::string& each) { return shards_.contains(each); });
    const bool has_experts = description.traits[i].has(MB_EXPERTS);
    for (int64_t expert = 0; expert < (has_experts ? parameter.shape[0] : 1); ++expert) {
      if (name == names.end() || !shards_.at(*name).contains(expert)) {
        audit.missing(has_experts ? fmt::format("expert {} of {}", expert, parameter.name) : parameter.name);
        continue;
      }
      account_for(shards_.at(*name).at(expert));
      match_expert(i, description, shards_.at(*name).at(expert), *mapping, audit);
    }
  }
  // The last stage of a tied model keeps a replica of the embedding as its head.
  for (const auto& [name, experts] : shards_) {
    for (const auto& [expert, shards] : experts) {
      if ((name == kHead && ran_tied_ && !has_head) || (drop_mtp && is_mtp(name))) account_for(shards);
    }
  }
  return mapping;
}

}  // namespace mbridge
