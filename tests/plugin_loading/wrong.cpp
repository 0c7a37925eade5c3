// A plugin for Llama with one of the mistakes that authors make, which the environment variable FAULT chooses.

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "mbridge/blocks/attention.hpp"
#include "mbridge/blocks/decoder.hpp"
#include "mbridge/blocks/mlp.hpp"
#include "mbridge/blocks/rope.hpp"

namespace {

using namespace mbridge::sdk;

bool fault_is(const std::string& name) {
  const char* fault = std::getenv("FAULT");
  return fault != nullptr && fault == name;
}

void translate(const Translation& t) {
  translate_decoder(t);
  translate_attention(t);
  if (t.to_megatron() || !fault_is("one-way")) translate_rope(t);
  translate_swiglu(t);
  if (fault_is("own-setting") && t.to_megatron()) t.link_real("mlp_norm_eps", "own_epsilon", 1e-6);
}

void own_mlp(const Scope& layer, int64_t index) {
  const Scope s = layer.at("mlp.", "mlp.");
  const int64_t hidden = s.size("hidden_size"), width = s.size("ffn_hidden_size");
  const Norm before = folded_norm(layer, "post_attention_layernorm", "mlp.linear_fc1", "pre_mlp_layernorm", hidden);
  const double epsilon = s.megatron("own_epsilon").otherwise(s.megatron("layernorm_epsilon")).real();
  const Value x = fault_is("unused") ? s.hidden() : before(s.hidden(), epsilon);

  const View fused = s.parameter({"linear_fc1.weight", {2 * width, hidden}, Split::rows, 0, equal_sections(2, width)});
  const View gate = s.tensor("gate_proj.weight", {width, hidden});
  const View up = s.tensor(fault_is("misnamed") ? "upper.weight" : "up_proj.weight", {width, hidden});
  s.pair(fault_is("swapped") ? up : gate, fused.rows(0, width));
  s.pair(fault_is("swapped") ? gate : up, fused.rows(fault_is("overlap") ? 0 : width, width));
  if (fault_is("rare-form") && s.has_form("scaled", "scale", false)) s.tensor("scale", {1});

  const Value both = op::linear(s, x, {fused});
  const Value inner = op::swiglu(s, op::section(s, both, 0), op::section(s, both, 1));
  const Linear down{hidden, width, fault_is("split") ? Split::none : Split::columns};
  add_to_hidden(s, linear(s, "down_proj", "linear_fc2", down)(inner));
  if (fault_is("only-one-layer") && index == 0) s.hidden() = norm(s, "extra", "extra", hidden)(s.hidden());
}

void describe(const Scope& model) {
  if (fault_is("crash")) std::raise(SIGSEGV);
  if (fault_is("exit")) std::exit(0);
  if (fault_is("prints")) std::puts("not JSON");
  const Embeddings tables = decoder(model, [](const Scope& layer, int64_t index) {
    attention(layer);
    own_mlp(layer, index);
  });
  if (!fault_is("conversion-only")) predict(model, tables);
}

}  // namespace

const mb_plugin* mb_plugin_entry(const mb_host* host) {
  static const Plugin plugin(host, "wrong", "1", {{"llama", "LlamaForCausalLM", translate, describe, {}}});
  return plugin.entry();
}
