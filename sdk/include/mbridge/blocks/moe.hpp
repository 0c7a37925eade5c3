#pragma once

#include <optional>

#include "mbridge/blocks/decoder.hpp"
#include "mbridge/blocks/mlp.hpp"

// Mixtures of experts. E counts the routed experts.
namespace mbridge::sdk {

inline const LoraTargets kRouterTarget{{"router", "gate"}};

inline void translate_experts(const Translation& t, const std::string& hf_count, const std::string& hf_width) {
  t.link_count(hf_count, "num_moe_experts");
  t.link_count(hf_width, "moe_ffn_hidden_size");
  t.link_count("num_experts_per_tok", "moe_router_topk");
  t.implies("moe_grouped_gemm", true);
  t.implies("moe_token_dispatcher_type", "alltoall");
}

// Experts in every so many layers, but for those listed.
inline void translate_sparse_step(const Translation& t) {
  const int64_t layers = t.megatron("num_layers").count();
  Setting::List dense = t.hf("mlp_only_layers").otherwise(Setting::List()).list();
  if (!t.to_megatron()) {
    for (int64_t i = 0; i < layers; ++i) {
      if (!has_experts(t, i)) dense.emplace_back(i);
    }
    t.set_hf("mlp_only_layers", dense);
    return t.set_hf("decoder_sparse_step", 1);
  }
  const int64_t step = t.hf("decoder_sparse_step").otherwise(1).count();
  Setting::List sparse;
  for (int64_t i = 0; i < layers; ++i)
    sparse.emplace_back((i + 1) % step == 0 && std::count(dense.begin(), dense.end(), Setting(i)) == 0 ? 1 : 0);
  // A list makes Megatron store each layer under keys of its own, so it is given only when needed.
  if (std::count(sparse.begin(), sparse.end(), Setting(0)) > 0) t.set_megatron("moe_layer_freq", sparse);
}

inline void translate_softmax_router(const Translation& t, bool usually_normalised) {
  // Normalising the best k probabilities is a softmax over the best k logits.
  if (t.to_megatron())
    return t.set_megatron("moe_router_pre_softmax", !t.hf("norm_topk_prob").if_absent(usually_normalised).flag());
  t.set_hf("norm_topk_prob", !t.megatron("moe_router_pre_softmax").flag());
}

// transformers ranks a group of experts by its `scored_by` best; Megatron by its best top-k / topk_group.
inline void translate_groups(const Translation& t, int64_t scored_by, const Setting& usual_groups = 1,
                             const Setting& usual_kept = 1) {
  t.link_count("n_group", "moe_router_num_groups", usual_groups);
  t.link_count("topk_group", "moe_router_group_topk", usual_kept);
  if (!t.to_megatron()) return;
  const int64_t kept = t.megatron("moe_router_group_topk").count();
  const int64_t ratio = t.megatron("moe_router_topk").count() / kept;
  if (kept >= t.megatron("moe_router_num_groups").count()) {
    t.set_megatron("moe_router_num_groups", nullptr);
    t.set_megatron("moe_router_group_topk", nullptr);
  } else if (ratio != scored_by) {
    t.refuse("transformers ranks each of the n_group groups by its best " + std::to_string(scored_by) +
             ", but Megatron by its best num_experts_per_tok / topk_group = " + std::to_string(ratio) +
             ", so they would choose other experts");
  }
}

// DeepSeek-V3's router: sigmoid scores, a bias that only steers the choice, and weights that sum to the scaling factor.
inline void translate_sigmoid_router(const Translation& t, double usual_scale, int usual_groups, int usual_kept) {
  t.link_real("routed_scaling_factor", "moe_router_topk_scaling_factor", usual_scale);
  translate_groups(t, 2, usual_groups, usual_kept);
  t.implies("moe_router_score_function", "sigmoid");
  t.implies("moe_router_enable_expert_bias", true);
  t.implies("moe_router_dtype", "fp32");
  t.implies("moe_router_load_balancing_type", "seq_aux_loss");
  // Megatron normalises exactly when it takes more than one expert.
  const bool normalised = t.megatron("moe_router_topk").otherwise(2).count() > 1;
  if (!t.to_megatron()) return t.set_hf("norm_topk_prob", normalised);
  if (t.hf("norm_topk_prob").if_absent(true).flag() != normalised) {
    t.refuse(std::string("with this num_experts_per_tok, Megatron can only compute norm_topk_prob ") +
             (normalised ? "true" : "false"));
  }
}

// Megatron's two parameters of all experts, [E, parts x width, in] and [E, in, width], or their biases.
struct ExpertParameters {
  View first;
  View second;
};

inline ExpertParameters expert_parameters(const Scope& moe, int64_t in, bool biases) {
  const int64_t experts = moe.size("num_moe_experts");
  const int64_t width = moe.size("moe_ffn_hidden_size");
  const std::vector<mb_section> sections = equal_sections(first_projections(moe).size(), width);
  const int64_t rows = width * std::ssize(sections);
  if (biases) {
    return {moe.parameter({"experts.linear_fc1.bias", {experts, rows}, Split::rows, MB_EXPERTS, sections}),
            moe.parameter({"experts.linear_fc2.bias", {experts, in}, Split::none, MB_EXPERTS})};
  }
  moe.module("experts.linear_fc1", experts);
  moe.module("experts.linear_fc2", experts);
  constexpr uint32_t kFlags = MB_EXPERTS | MB_QUANTISABLE;
  return {moe.parameter({"experts.linear_fc1.weight", {experts, rows, in}, Split::rows, kFlags, sections}),
          moe.parameter({"experts.linear_fc2.weight", {experts, in, width}, Split::columns, kFlags})};
}

// Whether fused experts are [E, in, out]. Only a shape tells, and at least one of the two is not square.
inline bool has_transposed_experts(const Scope& moe, const std::string& first_name, const Shape& first,
                                   const Shape& second) {
  const bool first_is_square = first[1] == first[2], any_is_square = first_is_square || second[1] == second[2];
  const Shape& shape = first_is_square ? second : first;
  const std::string sign = (first_is_square ? "experts.down_proj" : first_name) + " " +
                           Setting(Setting::List{shape[0], shape[2], shape[1]}).show();
  // transformers 5 transposes only what does not fit.
  return moe.has_form("transposed_experts", sign, !any_is_square);
}

// Files hold a tensor for each expert and projection, or two for all of them. `form` names that choice.
inline Mlp routed_experts(const Scope& moe, int64_t in, const std::string& form, bool usually_transposed = false) {
  const auto [first, second] = expert_parameters(moe, in, false);
  const int64_t width = moe.size("moe_ffn_hidden_size");
  const std::vector<std::string> parts = first_projections(moe);
  Mlp experts{{moe, {first}}, {moe, {second}}};
  if (moe.has_form(form, "experts.down_proj", usually_transposed)) {
    const std::string first_name = parts.size() == 2 ? "experts.gate_up_proj" : "experts.up_proj";
    const bool transposed = usually_transposed && has_transposed_experts(moe, first_name, first.size(), second.size());
    for (const auto& [name, parameter] : {std::pair{first_name, first}, {"experts.down_proj", second}}) {
      const View as_stored = transposed ? parameter.transposed(1) : parameter;
      moe.pair(moe.tensor(name, as_stored.size()), as_stored);
    }
    return experts;
  }
  const auto name = [](int64_t expert, const std::string& part) {
    return "experts." + std::to_string(expert) + "." + part + ".weight";
  };
  for (int64_t e = 0; e < first.size()[0]; ++e) {
    for (int64_t i = 0; i < std::ssize(parts); ++i)
      moe.pair(moe.tensor(name(e, parts[i]), {width, in}), first[e].rows(i * width, width));
    moe.pair(moe.tensor(name(e, "down_proj"), {in, width}), second[e]);
  }
  return experts;
}

// A mixture's scope, with its normalised input and its choice of experts.
struct Router : Scope {
  Value input;
  Value routing;
};

// The norm before a mixture of experts, and its router.
inline Router router(const Scope& layer, const std::string& hf_norm, const std::string& hf_moe,
                     const std::string& hf_router) {
  const Scope s = layer.at(hf_moe, "mlp.");
  const Linear scores{s.size("num_moe_experts"), s.size("hidden_size"), Split::none, s.has("add_bias_linear")};
  const Value x = norm(layer, hf_norm, "pre_mlp_layernorm", scores.in, "mlp.linear_fc1.layer_norm_weight")(s.hidden());
  std::vector<View> weight_and_bias;
  for_weight_and_bias(scores, [&](const std::string& suffix, const Shape& shape, Split /*split*/) {
    weight_and_bias.push_back(s.weight(hf_router + suffix, {"router" + suffix, shape}));
  });
  op::Routing routing{.top_k = s.size("moe_router_topk"),
                      .sigmoid = s.megatron("moe_router_score_function") == "sigmoid",
                      .scale = s.megatron("moe_router_topk_scaling_factor").real(),
                      .groups = s.size("moe_router_num_groups"),
                      .kept_groups = s.size("moe_router_group_topk")};
  routing.normalize = routing.sigmoid ? routing.top_k > 1 : !s.has("moe_router_pre_softmax");
  if (s.has("moe_router_enable_expert_bias")) {
    routing.bias = {s.weight(hf_router + ".e_score_correction_bias",
                             {"router.expert_bias", {scores.out}, Split::none, MB_FLOAT32 | MB_NEVER_NARROW})};
  }
  return {s, x, op::route(s, x, weight_and_bias, routing)};
}

struct MoeNames {
  std::string norm = "post_attention_layernorm";
  std::string prefix = "mlp.";
  std::string fused_form = "fused_experts";  // the user's choice applies to every form that starts so
  std::string shared = "shared_experts.";
  std::string shared_gate = "shared_expert_gate";
  bool usually_transposed = false;  // the family's gated experts were published fused, as [E, in, out]
};

inline std::optional<Mlp> shared_expert(const Scope& moe, const MoeNames& hf = {}) {
  const Scope shared = moe.at(hf.shared, "shared_experts.");
  if (const Setting width = moe.megatron("moe_shared_expert_intermediate_size"); width.given())
    return mlp(shared, width.count());
  // Where a family has shared experts and a model has none, transformers still builds one, of no width.
  const bool family_has_them = moe.has("moe_router_enable_expert_bias") || moe.has("multi_latent_attention");
  if (shared.has_form("empty_shared_expert", "down_proj.weight", family_has_them)) {
    const int64_t hidden = moe.size("hidden_size");
    for (const std::string& part : first_projections(moe)) shared.tensor(part + ".weight", {0, hidden});
    shared.tensor("down_proj.weight", {hidden, 0});
  }
  return std::nullopt;
}

// What the shared expert adds to a token, given its output.
inline Value gate_shared_expert(const Router& s, const MoeNames& hf, Value output) {
  if (!s.has("moe_shared_expert_gate")) return output;
  const View weight = s.weight(hf.shared_gate + ".weight", {"shared_experts.gate_weight", {1, s.size("hidden_size")}});
  return op::sigmoid_gate(s, s.op("linear", {s.input}, {weight}, {{"float32", true}}), output);
}

// A layer's mixture of experts, with its router, any shared expert, and any latent projections.
inline void moe(const Scope& layer, const MoeNames& hf = {}) {
  const Router s = router(layer, hf.norm, hf.prefix, "gate");
  const int64_t hidden = s.size("hidden_size");
  const Setting latent = s.megatron("moe_latent_size");
  std::optional<Projection> narrow, widen;
  if (latent.given()) {
    narrow.emplace(linear(s, "fc1_latent_proj", "fc1_latent_proj", {latent.count(), hidden}));
    widen.emplace(linear(s, "fc2_latent_proj", "fc2_latent_proj", {hidden, latent.count()}));
  }
  const Mlp experts = routed_experts(s, latent.otherwise(hidden).count(), hf.fused_form, hf.usually_transposed);
  const std::optional<Mlp> shared = shared_expert(s, hf);

  // Half of the shared expert runs while the rows travel to other ranks, and half while they return.
  const Value rows = op::dispatch(s, narrow ? (*narrow)(s.input) : s.input, s.routing);
  const Value halfway = shared ? shared->widen(s.input) : Value();
  const Value routed = op::combine(s, experts(rows));
  if (shared) add_to_hidden(s, gate_shared_expert(s, hf, shared->second(halfway)));
  add_to_hidden(s, widen ? (*widen)(routed) : routed);
}

}  // namespace mbridge::sdk
