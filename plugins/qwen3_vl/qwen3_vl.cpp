// Qwen3-VL, dense and MoE: Qwen3 with a vision tower, whose inner features also enter the first text layers.

#include "mbridge/blocks/attention.hpp"
#include "mbridge/blocks/moe.hpp"
#include "mbridge/blocks/rope.hpp"
#include "mbridge/blocks/vision.hpp"

namespace {

using namespace mbridge::sdk;

// transformers and Megatron-Bridge both fix these for the tower.
constexpr double kEpsilon = 1e-6, kTheta = 10000;

// Megatron-Bridge's provider holds transformers' own config of the tower.
int64_t tower_size(const Call& call, const std::string& key, int64_t most = 1 << 16) {
  return call.megatron("vision_config/" + key).count(1, most);
}

// The blocks whose results are merged for the first text layers, one for each.
Setting::List deep_blocks(const Call& call) { return call.megatron("vision_config/deepstack_visual_indexes").list(); }

void link_list(const Translation& t, const std::string& hf, const std::string& megatron, const Setting::List& usual) {
  if (t.to_megatron()) return t.set_megatron(megatron, t.hf(hf).otherwise(usual).list());
  t.set_hf(hf, t.megatron(megatron).list());
}

void require_computable_tower(const Translation& t) {
  if (tower_size(t, "hidden_size") % (4 * tower_size(t, "num_heads")) != 0)
    t.refuse("the tower's hidden_size must give each of its num_heads a multiple of 4 columns");
  if (tower_size(t, "out_hidden_size") != t.megatron("hidden_size").count())
    t.refuse("the tower's out_hidden_size is not the text model's hidden_size");
  if (std::ssize(deep_blocks(t)) > t.megatron("num_layers").count())
    t.refuse("deepstack_visual_indexes has more entries than the text model has layers");
  int64_t last = -1;
  for (const Setting& block : deep_blocks(t)) {
    if (block.count(0) <= last || block.count(0) >= tower_size(t, "depth"))
      t.refuse("deepstack_visual_indexes must name blocks of the tower, in rising order");
    last = block.count(0);
  }
}

void translate_tower(const Translation& t) {
  const Translation tower = t.within("vision_config/");
  for (const auto& [key, usual] : {std::pair<std::string, int>{"depth", 27},
                                   {"hidden_size", 1152},
                                   {"intermediate_size", 4304},
                                   {"num_heads", 16},
                                   {"in_channels", 3},
                                   {"patch_size", 16},
                                   {"temporal_patch_size", 2},
                                   {"spatial_merge_size", 2},
                                   {"out_hidden_size", 3584},
                                   {"num_position_embeddings", 2304}}) {
    tower.link_count(key, "vision_config/" + key, usual);
  }
  link_list(tower, "deepstack_visual_indexes", "vision_config/deepstack_visual_indexes", {8, 16, 24});
  tower.expects("hidden_act", "gelu_pytorch_tanh");
  if (!t.to_megatron()) return;
  tower.expects("rope_parameters/rope_theta|rope_theta", kTheta);
  require_computable_tower(t);
}

// The pairs of a head turn with time, row and column in turn, for as long as each has a share left.
void translate_positions(const Translation& text) {
  translate_rope(text, {.theta = 500000});
  const std::string rope =
      !text.to_megatron() || text.hf("rope_scaling").filled() ? "rope_scaling/" : "rope_parameters/";
  link_list(text, rope + "mrope_section", "mrope_section", {24, 20, 20});
  if (text.megatron("mrope_section").list().size() != 3) text.refuse("mrope_section must have three entries");
  text.expects(rope + "rope_type|" + rope + "type", "default");
  text.expects(rope + "mrope_interleaved", true);
  text.implies("position_embedding_type", "mrope");
}

// `family` is how Megatron-Bridge's provider begins, and `config` is transformers' class for the tower.
void translate_shared(const Translation& t, const Setting& head_size, const std::string& family, const char* config) {
  const Translation text = t.within("text_config/");
  translate_decoder(text);
  translate_attention(text, head_size);
  translate_positions(text);
  translate_swiglu(text);
  text.expects("attention_bias", false);
  t.implies("qk_layernorm", true);
  t.link_flag("tie_word_embeddings", "share_embeddings_and_output_weights", false);
  t.link_count("image_token_id", "image_token_id", 151655);
  t.link_count("video_token_id", "video_token_id", 151656);
  t.link_count("vision_start_token_id", "vision_start_token_id", 151652);
  t.link_count("vision_end_token_id", "vision_end_token_id", 151653);
  translate_tower(t);
  t.implies("_target_", "megatron.bridge.models.qwen_vl.qwen3_vl_provider." + family + "ModelProvider");
  t.implies("vision_config/_target_", std::string("transformers.models.") + config);
}

void translate_dense(const Translation& t) {
  translate_shared(t, 128, "Qwen3VL", "qwen3_vl.configuration_qwen3_vl.Qwen3VLVisionConfig");
}

// The router always normalises, whatever norm_topk_prob says.
void translate_moe(const Translation& t) {
  translate_shared(t, {}, "Qwen3VLMoE", "qwen3_vl_moe.configuration_qwen3_vl_moe.Qwen3VLMoeVisionConfig");
  const Translation text = t.within("text_config/");
  translate_experts(text, "num_experts|num_local_experts", "moe_intermediate_size");
  translate_sparse_step(text);
  text.link_real("router_aux_loss_coef", "moe_aux_loss_coeff", 0.001);
}

Value embed_patches(const Scope& tower) {
  const Scope s = tower.part_of_tower("", "");
  const int64_t hidden = tower_size(s, "hidden_size"), side = tower_size(s, "patch_size", 1 << 10);
  const auto same = [&](const char* name, const Shape& shape) { return s.weight(name, {name, shape}); };
  const Shape filter{hidden, tower_size(s, "in_channels"), tower_size(s, "temporal_patch_size"), side, side};
  const View weight = same("patch_embed.proj.weight", filter), bias = same("patch_embed.proj.bias", {hidden});
  const Value x = op::patches(s, weight, bias, s.size("image_token_id"), tower_size(s, "spatial_merge_size", 64));
  return op::grid_embedding(s, x,
                            same("pos_embed.weight", {tower_size(s, "num_position_embeddings", 1 << 24), hidden}));
}

Value tower_block(const Scope& s, Value x) {
  const int64_t hidden = tower_size(s, "hidden_size"), heads = tower_size(s, "num_heads");
  const Value first = layer_norm(s, "norm1", "self_attention.linear_qkv.layer_norm_", hidden)(x, kEpsilon);
  const op::Rotation rotation = axial_rotation(kTheta, hidden / heads);
  x = op::add(s, x, patch_attention(s.at("attn.", "self_attention."), first, hidden, heads, rotation));
  const Value second = layer_norm(s, "norm2", "mlp.linear_fc1.layer_norm_", hidden)(x, kEpsilon);
  const int64_t width = tower_size(s, "intermediate_size");
  return op::add(s, x, gelu_mlp(s.at("mlp.", "mlp."), second, hidden, width, hidden, /*by_tanh=*/true));
}

// Makes a token of each square of patches. The last merger normalises each patch, and DeepStack's each square.
Value merger(const Scope& s, Value x, bool is_deep) {
  const int64_t hidden = tower_size(s, "hidden_size"), merge = tower_size(s, "spatial_merge_size");
  const int64_t joined = hidden * merge * merge;
  const LayerNorm norm = layer_norm(s, "norm", "patch_norm.", is_deep ? joined : hidden);
  s.module("patch_norm");
  x = is_deep ? norm(op::merge_patches(s, x), kEpsilon) : op::merge_patches(s, norm(x, kEpsilon));
  return gelu_mlp(s, x, joined, joined, s.size("hidden_size"), /*by_tanh=*/false);
}

// Puts the images' tokens into the residual stream, and returns what the first text layers add to them.
std::vector<Value> see(const Scope& model) {
  const Scope tower = model.at("model.visual.", "vision_model.");
  const Setting::List deep = deep_blocks(model);
  std::vector<Value> features;
  Value x = embed_patches(tower);
  for (int64_t i = 0; i < tower_size(model, "depth", kMaxLayers); ++i) {
    x = tower_block(tower.part_of_tower(numbered("blocks.", i), numbered("decoder.layers.", i)), x);
    if (std::count(deep.begin(), deep.end(), Setting(i)) == 0) continue;
    const std::string name = numbered("deepstack_merger_list.", std::ssize(features));
    features.push_back(merger(tower.part_of_aligner(name, "decoder." + name), x, /*is_deep=*/true));
  }
  const Scope last = tower.part_of_aligner("merger.", "merger.");
  model.hidden() = op::add_images(last, model.hidden(), merger(last, x, /*is_deep=*/false));
  return features;
}

void describe(const Scope& model) {
  const std::string hf = "model.language_model.";
  const Embeddings tables = embeddings(model, hf + "embed_tokens.weight");
  const std::vector<Value> features = see(model);
  for (int64_t i = 0; i < model.size("num_layers"); ++i) {
    const Scope layer = model.layer(numbered(hf + "layers.", i), numbered("decoder.layers.", i), i);
    attention(layer);
    has_experts(layer, i) ? moe(layer, {.usually_transposed = true}) : dense_mlp(layer);
    if (i < std::ssize(features)) layer.hidden() = op::add_images(layer, layer.hidden(), features[i]);
  }
  final_norm(model, hf + "norm", "decoder.final_layernorm");
  predict(model, tables);
}

}  // namespace

const mb_plugin* mb_plugin_entry(const mb_host* host) {
  const LoraTargets targets = kAttentionTargets + kGatedMlpTargets +
                              LoraTargets{{"vision_model.linear_qkv", "qkv"},
                                          {"vision_model.linear_proj", "proj"},
                                          {"vision_model.linear_fc1", "linear_fc1"},
                                          {"vision_model.linear_fc2", "linear_fc2"}};
  static const Plugin plugin(
      host, "qwen3_vl", PLUGIN_VERSION,
      {{"qwen3_vl", "Qwen3VLForConditionalGeneration", translate_dense, describe, targets},
       {"qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", translate_moe, describe, targets + kRouterTarget}});
  return plugin.entry();
}
