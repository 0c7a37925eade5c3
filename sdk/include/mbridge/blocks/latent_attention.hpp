#pragma once

#include "mbridge/blocks/rotation.hpp"

// Multi-head latent attention. Every tensor is the same on both sides.
namespace mbridge::sdk {

inline const LoraTargets kLatentAttentionTargets{
    {"linear_q_proj", "q_proj"},        {"linear_q_down_proj", "q_a_proj"},
    {"linear_q_up_proj", "q_b_proj"},   {"linear_kv_down_proj", "kv_a_proj_with_mqa"},
    {"linear_kv_up_proj", "kv_b_proj"}, {"linear_proj", "o_proj"}};

inline void translate_latent_attention(const Translation& t) {
  t.implies("multi_latent_attention", true);
  t.implies("qk_layernorm", true);
  t.link_optional("q_lora_rank", "q_lora_rank", 1536);
  t.link_count("kv_lora_rank", "kv_lora_rank", 512);
  t.link_count("qk_nope_head_dim", "qk_head_dim", 128);
  t.link_count("qk_rope_head_dim", "qk_pos_emb_head_dim", 64);
  t.link_count("v_head_dim", "v_head_dim", 128);
  t.implies("num_query_groups", t.megatron("num_attention_heads"));
  t.expects("num_key_value_heads", t.megatron("num_attention_heads"));
  t.expects("attention_bias", false);
  t.expects("rope_interleave", true);
  if (t.hf("rope_interleave").as<std::nullptr_t>() != nullptr)
    t.refuse("rope_interleave is null, which transformers takes for false");
}

inline void latent_attention(const Scope& layer) {
  const Scope s = layer.at("self_attn.", "self_attention.");
  const int64_t hidden = s.size("hidden_size");
  const int64_t heads = s.size("num_attention_heads");
  const int64_t plain = s.size("qk_head_dim");
  const int64_t rotary = s.size("qk_pos_emb_head_dim");
  const int64_t value = s.size("v_head_dim");
  const int64_t kv_rank = s.size("kv_lora_rank");
  const auto down = [&](int64_t out) {
    return Linear{.out = out, .in = hidden, .flags = MB_QUANTISABLE | MB_SERVED_TOGETHER};
  };
  constexpr double kLatentEpsilon = 1e-6;  // as in transformers and the models' own code, whatever the config says
  const bool yarn = s.megatron("rope_type") == "yarn";
  op::Rotation rotation = yarn ? yarn_rotation(s, rotary, "", /*rounds=*/true) : plain_rotation(s, rotary);
  rotation.interleaved = true;

  const Value x = norm(layer, "input_layernorm", "input_layernorm", hidden)(s.hidden());
  Value q;
  if (s.megatron("q_lora_rank").given()) {
    const int64_t q_rank = s.size("q_lora_rank");
    q = linear(s, "q_a_proj", "linear_q_down_proj", down(q_rank))(x);
    q = folded_norm(s, "q_a_layernorm", "linear_q_up_proj", "q_layernorm", q_rank)(q, kLatentEpsilon);
    q = linear(s, "q_b_proj", "linear_q_up_proj", {heads * (plain + rotary), q_rank, Split::rows})(q);
  } else {
    q = linear(s, "q_proj", "linear_q_proj", {heads * (plain + rotary), hidden, Split::rows})(x);
  }
  q = op::heads(s, q, plain + rotary);
  const Value turned_q = op::rope(s, op::columns(s, q, plain, rotary), rotation);
  q = op::join(s, op::columns(s, q, 0, plain), turned_q);

  // The turned part of the key is shared by all heads.
  const Value latent = linear(s, "kv_a_proj_with_mqa", "linear_kv_down_proj", down(kv_rank + rotary))(x);
  const Value turned_k = op::rope(s, op::columns(s, latent, kv_rank, rotary), rotation);
  Value kv = op::columns(s, latent, 0, kv_rank);
  kv = folded_norm(s, "kv_a_layernorm", "linear_kv_up_proj", "kv_layernorm", kv_rank)(kv, kLatentEpsilon);
  kv = linear(s, "kv_b_proj", "linear_kv_up_proj", {heads * (plain + value), kv_rank, Split::rows})(kv);
  kv = op::heads(s, kv, plain + value);
  const Value k = op::join(s, op::columns(s, kv, 0, plain), turned_k);

  const double gain = yarn_gain(s.megatron("rotary_scaling_factor").real(), s.megatron("mscale_all_dim").real());
  s.module("core_attention");
  const Value mixed = op::attention(s, q, k, op::columns(s, kv, plain, value),
                                    {gain * gain / std::sqrt(static_cast<double>(plain + rotary))});
  add_to_hidden(s, linear(s, "o_proj", "linear_proj", {hidden, heads * value, Split::columns})(mixed));
  s.derived("rotary_emb.inv_freq");
}

}  // namespace mbridge::sdk
