// How each kind of case builds its tensors and ops. tests/backends/torch_ops.py has the same recipes in PyTorch.
#include <algorithm>
#include <numeric>

#include "core/backends/suite/trial.hpp"
#include "core/base/error.hpp"
#include "core/base/text.hpp"

namespace mbridge::suite {
namespace {

constexpr DType f32 = DType::f32, i32 = DType::i32;

Extents like(const Tensor& tensor) { return {tensor.rows, tensor.heads, tensor.width}; }
Extents vector_of(int64_t width) { return {1, 1, width}; }
Draw weights_for(int64_t inputs) { return {1 / std::sqrt(static_cast<float>(inputs))}; }

Tensor output_like(Trial& t, const std::string& name, const Tensor& tensor) {
  return tensor ? t.output(name, like(tensor)) : Tensor{};
}

std::vector<int32_t> offsets_of(const std::vector<int32_t>& lengths) {
  std::vector<int32_t> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

std::vector<int32_t> draw_indices(Trial& t, int64_t count, int64_t bound) {
  std::vector<int32_t> values(count);
  for (int32_t& value : values) value = static_cast<int32_t>(t.random() % bound);
  return values;
}

}  // namespace

std::pair<ops::Documents, int64_t> documents_of(Case& c, Trial& t) {
  auto lengths = c.sizes("documents");
  if (lengths.empty()) throw UsageError(fmt::format("case '{}': documents is missing", printable(c.text)));
  lengths.resize(lengths.size() + c.size("empty", 0));
  const auto offsets = offsets_of(lengths);
  const int64_t longest = std::max<int64_t>(c.size("longest", 0), *std::max_element(lengths.begin(), lengths.end()));
  return {{t.indices("offsets", 1, offsets), longest}, offsets.back()};
}

namespace {

// Every fifth token carries no loss.
Tensor labels_of(Trial& t, int64_t tokens, int64_t ids) {
  auto labels = draw_indices(t, tokens, ids);
  for (int64_t i = 2; i < tokens; i += 5) labels[i] = -100;
  return t.indices("labels", 1, labels);
}

// b has one head, which all of a's heads share. Then come a cast, a row that repeats, and mixed dtypes in place.
void add(Case& c, Trial& t) {
  const Extents all{c.size("tokens"), c.size("heads", 1), c.size("width")}, one{all.rows, 1, all.width};
  ops::Add op{t.input("a", all), t.input("b", one), {}, static_cast<float>(c.number("scale", 1))};
  op.b.heads = all.heads;
  op.b.head_stride = 0;
  op.out = t.output("y", all);
  const Tensor widened = t.output("widened", all, f32), shifted = t.output("shifted", all);
  Tensor first_row = op.a;
  first_row.row_stride = 0;
  t.forward = {op, ops::Add{.a = op.out, .out = widened}, ops::Add{.a = first_row, .out = shifted},
               ops::Add{widened, shifted, shifted}};
  t.backward = {ops::SumHeads{t.input("dy", all), t.output("db", one)}};
}

void embedding(Case& c, Trial& t) {
  const int64_t tokens = c.size("tokens"), width = c.size("width"), ids = c.size("ids"), first = c.size("first_id", 0);
  const ops::Embedding op{t.indices("ids", 1, draw_indices(t, tokens, ids + 2 * first)),
                          t.input("table", {ids, 1, width}), t.output("y", {tokens, 1, width}), first};
  t.forward = {op};
  t.backward = {ops::EmbeddingBackward{op, t.input("dy", like(op.y)), t.accumulator("dtable", op.table)}};
}

// With `loads`, each expert has that many tokens, and `tokens` more rows follow that belong to none.
void linear(Case& c, Trial& t) {
  const auto loads = c.sizes("loads"), offsets = offsets_of(loads);
  const int64_t tokens = c.size("tokens") + offsets.back(), inputs = c.size("inputs"), outputs = c.size("outputs");
  const int64_t experts = std::max<int64_t>(1, std::ssize(loads));
  const bool accumulate = c.flag("accumulate");
  const auto result = [&](const std::string& name, int64_t width, std::optional<DType> dtype) {
    const Extents extents{tokens, 1, width};
    return accumulate ? t.updated(t.input(name, extents, {.dtype = dtype})) : t.output(name, extents, dtype);
  };
  const ops::Linear op{t.input("x", {tokens, 1, inputs}),
                       t.input("weight", {experts * outputs, 1, inputs}, weights_for(inputs)),
                       c.flag("bias") ? t.input("bias", {experts, 1, outputs}) : Tensor{},
                       loads.empty() ? Tensor{} : t.indices("offsets", 1, offsets),
                       result("y", outputs, c.flag("float_output") ? std::optional(f32) : std::nullopt),
                       static_cast<float>(c.number("scale", 1)),
                       accumulate};
  t.forward = {op};
  t.backward = {ops::LinearBackward{op, t.input("dy", like(op.y)), result("dx", inputs, std::nullopt),
                                    t.accumulator("dweight", c.flag("frozen") ? Tensor{} : op.weight),
                                    t.accumulator("dbias", op.bias), accumulate}};
}

// `loads` and `tokens` are as in `linear`.
void rescale(Case& c, Trial& t) {
  const auto loads = c.sizes("loads"), offsets = offsets_of(loads);
  const Extents all{c.size("tokens") + offsets.back(), 1, c.size("width")};
  const Extents columns{std::max<int64_t>(1, std::ssize(loads)), 1, all.width};
  const ops::Rescale op{t.input("x", all),
                        t.input("magnitude", columns, {0.3F, 1, f32}),
                        t.input("inverse_rms", columns, {0.3F, 2, f32}),
                        c.flag("bias") ? t.input("bias", columns) : Tensor{},
                        loads.empty() ? Tensor{} : t.indices("offsets", 1, offsets),
                        t.output("y", all),
                        static_cast<float>(c.number("scale", 1))};
  t.forward = {op};
  t.backward = {ops::RescaleBackward{op, t.input("dy", all), t.output("dx", all),
                                     t.accumulator("dmagnitude", op.magnitude), t.accumulator("dbias", op.bias)}};
}

void dropout(Case& c, Trial& t) {
  const Extents all{c.size("tokens"), 1, c.size("width")};
  const ops::Dropout op{t.input("x", all), t.output("y", all), static_cast<float>(c.number("probability")), 7};
  t.forward = {op};
  t.backward = {ops::Dropout{t.input("dy", all), t.output("dx", all), op.probability, op.seed}};
}

// Adds the ops that encode x both ways to `pass`.
ops::Quantize quantize(Trial& t, std::vector<ops::Op>& pass, const std::string& name, const Tensor& x,
                       ops::Scaling scaling, DType format) {
  ops::Quantize op{.x = x};
  Tensor delayed_scale;
  if (scaling == ops::Scaling::delayed) {
    delayed_scale = t.updated(t.given(name + "_scale", vector_of(1), f32, {1.0F / 128}));  // clips some of x
    op.amax_history = t.updated(t.given(name + "_history", vector_of(3), f32, {0, 2, 1}));
    t.wind_up.emplace_back(ops::UpdateScales{op.amax_history, delayed_scale, format, 1});
  }
  const auto encoded = [&](const std::string& prefix, int64_t rows, int64_t width) -> ops::Quantized {
    const Tensor codes = t.output(prefix + "_codes", {rows, 1, width}, format);
    const int64_t blocks = ceil_div(width, ops::scale_block);
    if (scaling == ops::Scaling::delayed) return {codes, delayed_scale, scaling};
    if (scaling == ops::Scaling::current) return {codes, t.output(prefix + "_scales", vector_of(1), f32), scaling};
    if (scaling == ops::Scaling::row_blocks)
      return {codes, t.output(prefix + "_scales", {blocks, 1, rows}, f32), scaling};
    const Tensor padded = t.output(prefix + "_scales", {ceil_div(rows, ops::scale_block), 1, round_up(blocks, 4)}, f32);
    return {codes, padded.slice_columns(0, blocks), scaling};
  };
  op.out = encoded(name, x.rows, x.width);
  op.transposed = encoded(name + "t", x.width, x.rows);
  pass.emplace_back(op);
  return op;
}

void fp8_linear(Case& c, Trial& t) {
  const int64_t tokens = c.size("tokens"), inputs = c.size("inputs"), outputs = c.size("outputs");
  const auto scaling = static_cast<ops::Scaling>(c.choice("scaling", {"delayed", "current", "blocks"}));
  const bool blocks = scaling == ops::Scaling::row_blocks;
  const Draw draw{static_cast<float>(c.number("deviation", 1))};
  const auto x = quantize(t, t.forward, "x", t.input("x", {tokens, 1, inputs}, draw), scaling, DType::f8_e4m3);
  const auto w = quantize(t, t.forward, "weight", t.input("weight", {outputs, 1, inputs}, weights_for(inputs)),
                          blocks ? ops::Scaling::tiles : scaling, DType::f8_e4m3);
  const auto dy = quantize(t, t.backward, "dy", t.input("dy", {tokens, 1, outputs}), scaling,
                           blocks ? DType::f8_e4m3 : DType::f8_e5m2);
  const Tensor bias = c.flag("bias") ? t.input("bias", vector_of(outputs)) : Tensor{};
  t.forward.emplace_back(ops::QuantizedProduct{x.out, w.out, bias, t.output("y", like(dy.x))});
  t.backward.emplace_back(ops::QuantizedProduct{dy.out, w.transposed, {}, t.output("dx", like(x.x))});
  if (c.flag("frozen")) return;
  t.backward.emplace_back(ops::QuantizedProduct{dy.transposed, x.transposed, {}, t.accumulator("dweight", w.x), true});
}

// Transformer Engine's recipes. With `plain`, NVFP4 goes without square blocks, rotation and stochastic rounding.
void microscaled_linear(Case& c, Trial& t) {
  const int64_t tokens = c.size("tokens"), inputs = c.size("inputs"), outputs = c.size("outputs");
  const auto format = static_cast<ops::MicroFormat>(c.choice("format", {"mxfp8", "nvfp4"}));
  const bool nvfp4 = format == ops::MicroFormat::nvfp4, refined = nvfp4 && !c.flag("plain");
  const auto encoded = [&](const std::string& name, int64_t rows, int64_t width) -> ops::Microscaled {
    const int64_t blocks = ceil_div(width, nvfp4 ? 16 : 32);
    return {t.output(name + "_codes", {rows, 1, blocks * (nvfp4 ? 8 : 32)}, nvfp4 ? DType::u8 : DType::f8_e4m3),
            t.output(name + "_scales", {rows, 1, blocks}, nvfp4 ? DType::f8_e4m3 : DType::f8_e8m0),
            nvfp4 ? t.output(name + "_outer", vector_of(1), f32) : Tensor{}, format};
  };
  const auto encode = [&](const std::string& name, int64_t rows, int64_t width, Draw draw) -> ops::Microscale {
    return {t.input(name, {rows, 1, width}, draw), encoded(name, rows, width), encoded(name + "t", width, rows)};
  };
  auto x = encode("x", tokens, inputs, {}), w = encode("weight", outputs, inputs, weights_for(inputs));
  auto dy = encode("dy", tokens, outputs, {static_cast<float>(c.number("deviation", 1))});
  w.square_blocks = x.rotate = dy.rotate = refined;
  if (refined) dy.seed = 7;
  const Tensor bias = c.flag("bias") ? t.input("bias", vector_of(outputs)) : Tensor{};
  t.forward = {x, w, ops::MicroscaledProduct{x.out, w.out, bias, t.output("y", like(dy.x))}};
  t.backward = {dy, ops::MicroscaledProduct{dy.out, w.transposed, {}, t.output("dx", like(x.x))},
                ops::MicroscaledProduct{dy.transposed, x.transposed, {}, t.accumulator("dweight", w.x), true}};
}

void norm(Case& c, Trial& t) {
  const Extents all{c.size("tokens"), c.size("heads", 1), c.size("width")};
  const bool residual = c.flag("residual"), gate = c.flag("gate");
  ops::RmsNorm op{t.input("x", all), residual ? t.input("residual", all) : Tensor{},
                  gate ? t.input("gate", all) : Tensor{},
                  t.input("weight", {1, gate ? all.heads : 1, all.width}, {0.3F, 1})};
  op.sum = output_like(t, "sum", op.residual);
  op.y = t.output("y", all);
  op.inverse_rms = t.temporary({all.rows, all.heads, 1}, f32);
  op.epsilon = static_cast<float>(c.number("epsilon", 1e-6));
  t.forward = {op};
  if (c.flag("forward_only")) return;
  t.backward = {ops::RmsNormBackward{op, t.input("dy", all), residual ? t.input("dsum", all) : Tensor{},
                                     t.output("dx", all), output_like(t, "dgate", op.gate),
                                     t.accumulator("dweight", op.weight)}};
}

void centre(Case& c, Trial& t) {
  const Extents all{c.size("tokens"), c.size("heads", 1), c.size("width")};
  t.forward = {ops::Centre{t.input("x", all, {1, 0.5F}), t.output("y", all)}};
  t.backward = {ops::Centre{t.input("dy", all), t.output("dx", all)}};
}

// In place, on the last `turned` columns of each head.
void rope(Case& c, Trial& t) {
  const Extents all{c.size("tokens"), c.size("heads"), c.size("width")};
  const int64_t turned = std::min(all.width, c.size("turned", all.width)), positions = all.rows + 3;
  const Tensor x = t.updated(t.input("x", all)).slice_columns(all.width - turned, turned);
  const Tensor dy = t.updated(t.input("dy", all)).slice_columns(all.width - turned, turned);
  const Tensor table = t.input("table", {positions, 1, turned}, {0.7F, 0, f32});
  ops::Rope op{x, table, t.indices("positions", 1, draw_indices(t, all.rows, positions)), x, c.flag("interleaved")};
  t.forward = {op};
  t.backward = {ops::Rope{dy, table, op.positions, dy, op.interleaved, true}};
}

// x and up are the halves of one matrix, as one linear layer makes them.
void activation(Case& c, Trial& t) {
  const auto kind = static_cast<ops::Nonlinearity>(
      c.choice("kind", {"swiglu", "clamped_glu", "relu_squared", "sigmoid_gate", "gelu", "gelu_tanh"}));
  const bool has_no_up = kind == ops::Nonlinearity::relu_squared || kind >= ops::Nonlinearity::gelu;
  const int64_t tokens = c.size("tokens"), width = c.size("width"), up = has_no_up ? 0 : width;
  const Tensor x = t.input("x", {tokens, 1, width + up}, {4}), dx = t.output("dx", like(x));
  // No BF16 value equals this limit, where the slope would be a matter of convention.
  const ops::Activation op{kind, x.slice_columns(0, width), x.slice_columns(width, up),
                           t.output("y", {tokens, 1, width}), 7.01F};
  t.forward = {op};
  t.backward = {
      ops::ActivationBackward{op, t.input("dy", like(op.y)), dx.slice_columns(0, width), dx.slice_columns(width, up)}};
}

// k and v are sections of one matrix, or with `interleaved` of each of its heads, as in MLA. With `earlier`, each
// document has that many keys before its queries, and `spare` unused rows after them.
void attention(Case& c, Trial& t) {
  const auto [documents, tokens] = documents_of(c, t);
  const int64_t heads = c.size("heads"), kv_heads = c.size("kv_heads", heads);
  const int64_t width = c.size("width"), value_width = c.size("value_width", width);
  ops::Attention op{.q = t.input("q", {tokens, heads, width}),
                    .sinks = c.flag("sinks") ? t.input("sinks", vector_of(heads), {1, 2, f32}) : Tensor{},
                    .documents = documents,
                    .y = t.output("y", {tokens, heads, value_width}),
                    .log_sums = t.temporary({tokens, heads, 1}, f32),
                    .scale = 1 / std::sqrt(static_cast<float>(width)),
                    .causal = !c.flag("both_ways"),
                    .window = c.size("window", 0)};
  int64_t keys = tokens;
  if (auto counts = c.sizes("earlier"); !counts.empty()) {
    auto rooms = c.sizes("documents");
    rooms.resize(documents.count());
    counts.resize(rooms.size());
    for (size_t d = 0; d < rooms.size(); ++d) {
      counts[d] += rooms[d];
      rooms[d] = counts[d] + static_cast<int32_t>(c.size("spare", 0));
    }
    op.key_documents = {t.indices("key_offsets", 1, offsets_of(rooms)), *std::max_element(rooms.begin(), rooms.end())};
    op.key_counts = t.indices("key_counts", 1, counts);
    keys = offsets_of(rooms).back();
  }
  const auto sections = [&](const Tensor& both) {
    const Tensor by_head = both.with_heads(kv_heads);
    if (c.flag("interleaved"))
      return std::pair{by_head.slice_columns(0, width), by_head.slice_columns(width, value_width)};
    return std::pair{both.slice_columns(0, kv_heads * width).with_heads(kv_heads),
                     both.slice_columns(kv_heads * width, kv_heads * value_width).with_heads(kv_heads)};
  };
  const Tensor kv = t.input("kv", {keys, 1, kv_heads * (width + value_width)});
  std::tie(op.k, op.v) = sections(kv);
  const auto [dk, dv] = sections(t.output("dkv", like(kv)));
  t.forward = {op};
  t.backward = {ops::AttentionBackward{op, t.input("dy", like(op.y)), t.output("dq", like(op.q)), dk, dv,
                                       t.accumulator("dsinks", op.sinks)}};
}

void route(Case& c, Trial& t) {
  const Extents all{c.size("tokens"), 1, c.size("experts")}, chosen{all.rows, 1, c.size("top_k")};
  const auto balance = static_cast<float>(c.number("balance", 0));
  ops::Route op{t.input("logits", all, {.dtype = f32}),
                c.flag("bias") ? t.input("bias", vector_of(all.width), {0.1F, 0, f32}) : Tensor{},
                t.output("experts", chosen, i32), t.output("weights", chosen, f32),
                balance != 0 ? t.output("probabilities", all, f32) : Tensor{}};
  op.sigmoid = c.flag("sigmoid");
  op.normalize = c.flag("normalize");
  op.scale = static_cast<float>(c.number("scale", 1));
  op.groups = static_cast<int>(c.size("groups", 1));
  op.kept_groups = static_cast<int>(c.size("kept_groups", 1));
  op.group_best = static_cast<int>(c.size("group_best", 2));
  const Tensor counts = balance != 0 ? t.indices("counts", 1, draw_indices(t, all.width, 50)) : Tensor{};
  t.forward = {op};
  t.backward = {ops::RouteBackward{op, t.input("dweights", chosen, {.dtype = f32}), counts,
                                   t.output("dlogits", all, f32), balance}};
}

Tensor random_choices(Trial& t, int64_t tokens, int64_t experts, int64_t top_k) {
  std::vector<int32_t> order(experts);
  std::vector<float> choices;
  std::iota(order.begin(), order.end(), 0);
  for (int64_t token = 0; token < tokens; ++token) {
    std::shuffle(order.begin(), order.end(), t.random);
    choices.insert(choices.end(), order.begin(), order.begin() + top_k);
  }
  return t.given("experts", {tokens, 1, top_k}, i32, choices);
}

// The weights take few values, so that many are equal. The last `padding` tokens are no real ones.
void capacity(Case& c, Trial& t) {
  const int64_t tokens = c.size("tokens"), experts = c.size("experts"), top_k = c.size("top_k");
  std::vector<float> weights(tokens * top_k);
  for (float& weight : weights) weight = static_cast<float>(t.random() % 23) / 7;
  t.forward = {ops::KeepHeaviest{random_choices(t, tokens, experts, top_k),
                                 t.given("weights", {tokens, 1, top_k}, f32, weights),
                                 t.output("kept", {tokens, 1, top_k}, i32), static_cast<int>(experts),
                                 static_cast<int>(c.size("capacity")), tokens - c.size("padding", 0)}};
}

// Both sides of the experts. Tokens choose among `experts`, of which `local` from first_expert on are here.
void dispatch(Case& c, Trial& t) {
  const int64_t tokens = c.size("tokens"), width = c.size("width"), experts = c.size("experts");
  const int64_t top_k = std::min(experts, c.size("top_k")), local = c.size("local", experts);
  const Extents chosen{tokens, 1, top_k}, by_token{tokens, 1, width}, by_slot{tokens * top_k, 1, width};
  const ops::PlanDispatch plan{
      random_choices(t, tokens, experts, top_k),      t.output("slots", chosen, i32),
      t.output("offsets", vector_of(local + 1), i32), t.output("counts", vector_of(local), i32),
      static_cast<int>(c.size("first_expert", 0)),    static_cast<int>(c.size("capacity", INT32_MAX))};
  const ops::Combine combine{t.input("results", by_slot), plan.slots, t.input("weights", chosen, {.dtype = f32}),
                             c.flag("addend") ? t.input("addend", by_token) : Tensor{}, t.output("y", by_token)};
  t.forward = {plan, ops::Dispatch{t.input("x", by_token), plan.slots, t.output("rows", by_slot)}, combine};
  t.backward = {ops::CombineBackward{combine, t.input("dy", by_token), t.output("dresults", by_slot),
                                     t.output("dweights", chosen, f32)},
                ops::Combine{.rows = t.input("drows", by_slot), .slots = plan.slots, .y = t.output("dx", by_token)}};
}

// With `states`: in, out, both, or in_place, which is one tensor for both and has no backward pass.
template <class Op, class MakeBackward>
void add_passes(Case& c, Trial& t, Op op, Extents state, std::optional<DType> dtype, MakeBackward make_backward) {
  enum { none, in, out, both, in_place };
  const int states = c.choice("states", {"none", "in", "out", "both", "in_place"}, none);
  if (states == in || states == both) op.initial_state = t.input("initial_state", state, {.dtype = dtype});
  if (states == out || states == both) op.final_state = t.output("final_state", state, dtype);
  if (states == in_place) op.initial_state = op.final_state = t.updated(t.input("state", state, {.dtype = dtype}));
  t.forward = {op};
  if (states == in_place) return;
  auto backward = make_backward(op);
  if (op.initial_state) backward.dinitial_state = t.output("dinitial_state", state, dtype);
  if (op.final_state) backward.dfinal_state = t.input("dfinal_state", state, {.dtype = dtype});
  t.backward = {backward};
}

void convolution(Case& c, Trial& t) {
  const auto [documents, tokens] = documents_of(c, t);
  const Extents all{tokens, 1, c.size("width")};
  const ops::CausalConvolution op{t.input("x", all), t.input("weight", {all.width, 1, c.size("taps", 4)}, {0.5F}),
                                  c.flag("bias") ? t.input("bias", vector_of(all.width)) : Tensor{}, documents,
                                  t.output("y", all)};
  add_passes(c, t, op, {documents.count(), op.weight.width - 1, all.width}, std::nullopt, [&](const auto& forward) {
    return ops::CausalConvolutionBackward{forward, t.input("dy", all), t.output("dx", all),
                                          t.accumulator("dweight", op.weight), t.accumulator("dbias", op.bias)};
  });
}

// Steps are small enough for a state to last across several chunks.
void scan(Case& c, Trial& t) {
  const auto [documents, tokens] = documents_of(c, t);
  const Extents all{tokens, c.size("heads"), c.size("width")}, shared{tokens, c.size("groups"), c.size("state")};
  const auto per_head = [&](const std::string& name, float mean) {
    return t.input(name, vector_of(all.heads), {1, mean, f32});
  };
  ops::Scan op{t.input("x", all),     t.input("dt", {tokens, 1, all.heads}),
               t.input("b", shared),  t.input("c", shared),
               per_head("a_log", -1), per_head("dt_bias", -3),
               per_head("skip", 0),   documents,
               t.output("y", all)};
  op.least_step = static_cast<float>(c.number("least_step", 0));
  op.greatest_step = static_cast<float>(c.number("greatest_step", INFINITY));
  add_passes(c, t, op, {documents.count(), all.heads * all.width, shared.width}, f32, [&](const auto& forward) {
    return ops::ScanBackward{forward,
                             t.input("dy", all),
                             t.output("dx", all),
                             t.output("ddt", like(op.dt)),
                             t.output("db", shared),
                             t.output("dc", shared),
                             t.accumulator("da_log", op.a_log),
                             t.accumulator("ddt_bias", op.dt_bias),
                             t.accumulator("dskip", op.skip)};
  });
}

// The vocabulary in two shards, as tensor parallelism has it.
void sharded_loss(Case& c, Trial& t) {
  const int64_t tokens = c.size("tokens"), ids = c.size("ids"), cut = std::min(ids - 1, c.size("cut"));
  const Tensor logits = t.input("logits", {tokens, 1, ids}, {3}), dlogits = t.output("dlogits", like(logits));
  const Tensor labels = labels_of(t, tokens, ids), log_sums = t.output("log_sums", vector_of(tokens), f32);
  const auto shard = [&](const std::string& losses, int64_t first, int64_t count) {
    return ops::CrossEntropy{
        logits.slice_columns(first, count),  labels, log_sums, t.output(losses, vector_of(tokens), f32),
        dlogits.slice_columns(first, count), 0.5F,   first,    true};
  };
  t.forward = {ops::CrossEntropy{logits, labels, log_sums, t.output("losses", vector_of(tokens), f32)}};
  t.backward = {shard("low_losses", 0, cut), shard("high_losses", cut, ids - cut)};
}

void linear_loss(Case& c, Trial& t) {
  const int64_t tokens = c.size("tokens"), width = c.size("width"), ids = c.size("ids");
  ops::LinearCrossEntropy op{t.input("x", {tokens, 1, width}), t.input("weight", {ids, 1, width}, weights_for(width)),
                             labels_of(t, tokens, ids), t.output("losses", vector_of(tokens), f32)};
  op.dx = t.output("dx", like(op.x));
  op.dweight = t.accumulator("dweight", c.flag("frozen") ? Tensor{} : op.weight);
  op.gradient_scale = 0.5F;
  op.chunk_tokens = c.size("chunk", op.chunk_tokens);
  t.forward = {op};
}

void divergence(Case& c, Trial& t) {
  const int64_t tokens = c.size("tokens"), ids = c.size("ids");
  const auto per_token = [&] { return t.temporary(vector_of(tokens), f32); };
  const ops::Divergence op{t.input("logits", {tokens, 1, ids}, {1.5F}),      per_token(),
                           t.input("teacher_logits", {tokens, 1, ids}, {2}), per_token(),
                           t.output("losses", vector_of(tokens), f32),       per_token(),
                           static_cast<float>(c.number("beta", 0.5))};
  const Tensor labels = labels_of(t, tokens, ids);
  t.set_up = {ops::CrossEntropy{op.logits, labels, op.log_sums, per_token()},
              ops::CrossEntropy{op.teacher_logits, labels, op.teacher_log_sums, per_token()}};
  t.forward = {op};
  t.backward = {ops::DivergenceBackward{op, t.output("dlogits", like(op.logits)), 0.5F}};
}

void adamw(Case& c, Trial& t) {
  const Extents all = vector_of(c.size("count"));
  const auto state = [&](const std::string& name, Draw draw) { return t.updated(t.input(name, all, draw)); };
  const Tensor master = state("master", {0.1F, 0, f32});
  ops::AdamW op{
      .weight = master,
      .gradient = state("gradient", {1, 0, f32}),
      .mean = state("mean", {0.01F, 0, f32}),
      .variance = state("variance", {1e-4F, 1e-3F, f32}),
      .sum_squares = t.updated(t.given("sum_squares", vector_of(1), f32, {static_cast<float>(c.number("others", 0))})),
      .learning_rate = 0.1F,
      .beta2 = 0.95F,
      .epsilon = 1e-3F,
      .weight_decay = 0.1F,
      .gradient_scale = 0.5F,
      .max_norm = static_cast<float>(c.number("max_norm", 0)),
      .step = c.size("step", 1)};
  if (c.dtype == DType::bf16) {
    op.weight = t.output("weight", all, DType::bf16);
    op.remainder = t.temporary(all, DType::i16);
    t.set_up = {ops::SplitMaster{master, op.weight, op.remainder}};
    t.wind_up = {ops::JoinMaster{op.weight, op.remainder, master}};
  }
  t.forward = {ops::SumSquares{op.gradient, op.sum_squares}, op};
}

}  // namespace

void follow_recipe(Case& settings, Trial& trial) {
  static const std::map<std::string, void (*)(Case&, Trial&)> recipes{{"activation", activation},
                                                                      {"adamw", adamw},
                                                                      {"add", add},
                                                                      {"attention", attention},
                                                                      {"centre", centre},
                                                                      {"convolution", convolution},
                                                                      {"capacity", capacity},
                                                                      {"dispatch", dispatch},
                                                                      {"divergence", divergence},
                                                                      {"dropout", dropout},
                                                                      {"embedding", embedding},
                                                                      {"fp8_linear", fp8_linear},
                                                                      {"linear", linear},
                                                                      {"linear_loss", linear_loss},
                                                                      {"microscaled_linear", microscaled_linear},
                                                                      {"norm", norm},
                                                                      {"rescale", rescale},
                                                                      {"rope", rope},
                                                                      {"route", route},
                                                                      {"scan", scan},
                                                                      {"sharded_loss", sharded_loss}};
  const auto found = recipes.find(settings.recipe);
  if (found == recipes.end() && !settings.plugin_op) {
    std::vector<std::string> names;
    names.reserve(recipes.size());
    for (const auto& [name, recipe] : recipes) names.push_back(name);
    throw UsageError(
        fmt::format("there is no recipe '{}', only {}", printable(settings.recipe), list_some(names, names.size())));
  }
  settings.plugin_op ? follow_plugin_recipe(settings, trial) : found->second(settings, trial);
  settings.refuse_unread_keys();
}

}  // namespace mbridge::suite
