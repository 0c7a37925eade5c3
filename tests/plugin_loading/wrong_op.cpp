// A plugin whose own op, y = x times a gain for each head, has the mistake that the environment variable FAULT chooses.

#include <cstdlib>

#include "mbridge/blocks/decoder.hpp"
#include "mbridge/blocks/mlp.hpp"

namespace {

using namespace mbridge::sdk;

const std::string fault = std::getenv("FAULT") != nullptr ? std::getenv("FAULT") : "";

void run_head(const mb_run& run, int64_t h) {
  const mb_tensor& x = run.inputs[0];
  const float extra = fault == "head-number" ? 1 + static_cast<float>(h) : 1;
  const float gain = extra * load(run.parameters[0], 0, h);
  float dgain = 0;
  for (int64_t t = 0; t < x.rows; ++t) {
    for (int64_t i = 0; i < x.width; ++i) {
      if (run.backward == 0) {
        store(run.result, t, h, i, gain * load(x, t, h, i));
        continue;
      }
      const float dy = load(run.result_gradient, t, h, i);
      const float slip = fault == "five-percent" ? 1.05F : fault == "late-token" && t == 66 ? 0 : 1;
      store(run.input_gradients[0], t, h, i, fault == "nan" ? NAN : slip * gain * dy);
      dgain += extra * dy * load(x, t, h, i);
    }
  }
  if (run.backward == 0 || fault == "no-gradient" || (fault == "one-head" && h == 0)) return;
  float& total = *address<float>(run.parameter_gradients[0], 0, h);
  total = fault == "overwrites" ? dgain : total + dgain;
}

void run_op(const mb_run& run) {
  if (fault == "throws" && run.backward != 0) throw std::runtime_error("no backward pass yet");
  for (int64_t h = 0; h < run.inputs[0].heads; ++h) run_head(run, h);
}

void translate(const Translation& t) {
  translate_decoder(t);
  translate_swiglu(t);
}

void describe(const Scope& model) {
  const Embeddings tables = decoder(model, [](const Scope& s, int64_t /*index*/) {
    constexpr int64_t kHeads = 4, kWidth = 6;
    const int64_t hidden = s.size("hidden_size");
    const Value x = op::heads(s, linear(s, "in", "in", {kHeads * kWidth, hidden, Split::rows})(s.hidden()), kWidth);
    const Value y = s.op("wrong_op.gain", {x}, {s.weight("gain", {"gain", {kHeads}, Split::rows})});
    add_to_hidden(s, linear(s, "out", "out", {hidden, kHeads * kWidth, Split::columns})(y));
  });
  predict(model, tables);
}

}  // namespace

const mb_plugin* mb_plugin_entry(const mb_host* host) {
  const auto sizes = [](const mb_run& run, mb_op_sizes& found) { found.result_width = run.inputs[0].width; };
  static const Plugin plugin(host, "wrong_op", "1", {{"llama", "LlamaForCausalLM", translate, describe, {}}},
                             {{"wrong_op.gain", 1, {MB_START_ONE}, sizes, {kernel<run_op>(MB_REFERENCE)}, {}}});
  return plugin.entry();
}
