#include "core/graph/low_precision.hpp"

#include "core/graph/pass.hpp"

namespace mbridge::graph {
namespace {

// One expert's rows, with zeros after them, and their codes. `rows` is the most that an expert can have.
class ExpertRows {
 public:
  ExpertRows(Executor& executor, Scheme scheme, Operand operand, const Tensor& all, int64_t rows)
      : executor_(executor), scheme_(scheme), operand_(operand), all_(all) {
    if (operand != Operand::weight) padded_ = executor.allocate({all.dtype, rows, 1, all.width});
    memory_ = {executor.allocate(Codes(scheme, operand, rows, all.width).memory()),
               executor.allocate(Codes(scheme, operand, all.width, rows).memory())};
  }

  void encode(int64_t first, int64_t count, bool with_plain, bool with_transposed, uint64_t seed = 0) {
    Tensor rows = all_.slice_rows(first, count);
    if (operand_ != Operand::weight && count % kScaledRowMultiple != 0) {
      executor_.copy(rows, padded_.slice_rows(0, count));
      rows = padded_.slice_rows(0, round_up(count, kScaledRowMultiple));
      executor_.zero(rows.slice_rows(count, rows.rows - count));
    }
    plain = with_plain ? Codes(scheme_, operand_, rows.rows, rows.width, memory_[0].data) : Codes();
    transposed = with_transposed ? Codes(scheme_, operand_, rows.width, rows.rows, memory_[1].data) : Codes();
    if (plain || transposed) Codes::encode(executor_, rows, plain, transposed, {}, seed);
  }

  Codes plain, transposed;

 private:
  Executor& executor_;
  Scheme scheme_;
  Operand operand_;
  Tensor all_;
  Array padded_;
  std::array<Array, 2> memory_;
};

// Calls visit(expert, first row, rows) for each expert that has some.
template <class Visit>
void for_each_busy_expert(const std::vector<int32_t>& offsets, const Visit& visit) {
  for (size_t e = 0; e + 1 < offsets.size(); ++e) {
    if (offsets[e] < offsets[e + 1]) visit(static_cast<int64_t>(e), offsets[e], offsets[e + 1] - offsets[e]);
  }
}

}  // namespace

LowPrecision::LowPrecision(const Graph& graph, const Placement& placement, Executor& executor, const Options& options)
    : placement_(placement), executor_(executor), scheme_(options.scheme) {
  std::vector<size_t> layers;
  for (size_t i = 0; i < graph.main_segments(); ++i) {
    if (graph.segments[i].is_layer) layers.push_back(i);
  }
  std::vector<std::string> delayed;
  for (const Node& node : graph.nodes) {
    if (node.name != "linear" || node.flag("float32") || placement.stage_of(node.segment) != placement.stage) continue;
    if (node.rows == Rows::patches) continue;
    // Multi-token prediction goes with the last layer.
    const int64_t layer = std::upper_bound(layers.begin(), layers.end(), node.segment) - layers.begin() - 1;
    const Parameter& matrix = graph.parameters[node.parameters[0]];
    if (layer < options.first_plain || layer >= std::ssize(layers) - options.last_plain ||
        (matrix.has_experts && !options.with_experts))
      continue;
    layers_[node.index] = {&matrix};
    if (scheme_ == Scheme::fp8_delayed && !matrix.has_experts) delayed.push_back(matrix.name);
  }
  if (!delayed.empty()) delayed_scales.emplace(std::move(delayed), placement.whole_copies, executor);
}

Codes::Delay LowPrecision::delay(const Layer& layer, Operand operand) const {
  return delayed_scales ? delayed_scales->of(layer.matrix->name, operand) : Codes::Delay();
}

Codes LowPrecision::allocate(Operand operand, int64_t rows, int64_t width, std::vector<Array>& memory) const {
  memory.push_back(executor_.allocate(Codes(scheme_, operand, rows, width).memory()));
  return {scheme_, operand, rows, width, memory.back().data};
}

Codes LowPrecision::weight_codes(const Node& node, const Tensor& weight, bool transposed, std::vector<Array>& memory) {
  Layer& layer = layers_.at(node.index);
  if (placement_.sharding == Sharding::everything) {
    Codes none, codes = allocate(Operand::weight, transposed ? weight.width : weight.rows,
                                 transposed ? weight.rows : weight.width, memory);
    Codes::encode(executor_, weight, transposed ? none : codes, transposed ? codes : none,
                  delay(layer, Operand::weight), 0);
    return codes;
  }
  if (!layer.weight) {
    const auto kept = [&](const char* which, int64_t rows, int64_t width) {
      const Extent extent = Codes(scheme_, Operand::weight, rows, width).memory();
      return Codes(scheme_, Operand::weight, rows, width,
                   executor_.named(which + layer.matrix->name, "encoded weights", extent).data);
    };
    layer.weight = kept("codes of ", weight.rows, weight.width);
    layer.transposed = kept("transposed codes of ", weight.width, weight.rows);
    Codes::encode(executor_, weight, layer.weight, layer.transposed, delay(layer, Operand::weight), 0);
  }
  const Codes codes = transposed ? layer.transposed : layer.weight;
  if (executor_.planning()) layer.weight = {};
  return codes;
}

LowPrecision::Backward LowPrecision::run(Pass& pass, const Node& node, const ops::Linear& op) {
  if (op.expert_offsets) return run_experts(pass, node, op);
  const Layer& layer = layers_.at(node.index);
  std::vector<Array> brief, kept;
  Codes x = allocate(Operand::input, op.x.rows, op.x.width, brief), x_transposed;
  if (pass.records() && layer.matrix->trainable) x_transposed = allocate(Operand::input, op.x.width, op.x.rows, kept);
  Codes::encode(executor_, op.x, x, x_transposed, delay(layer, Operand::input), 0);
  Codes::multiply(executor_, x, weight_codes(node, op.weight, /*transposed=*/false, brief), op.bias, op.y,
                  /*accumulate=*/false);

  return
      [this, &node, &layer, x_transposed, kept, seed = pass.task.seed - node.index](const ops::LinearBackward& back) {
        std::vector<Array> memory;
        Codes dy, dy_transposed;
        if (back.dx) dy = allocate(Operand::gradient, back.dy.rows, back.dy.width, memory);
        if (back.dweight) dy_transposed = allocate(Operand::gradient, back.dy.width, back.dy.rows, memory);
        if (dy || dy_transposed)
          Codes::encode(executor_, back.dy, dy, dy_transposed, delay(layer, Operand::gradient), seed);
        if (dy)
          Codes::multiply(executor_, dy, weight_codes(node, back.forward.weight, /*transposed=*/true, memory), {},
                          back.dx, back.accumulate);
        if (dy_transposed)
          Codes::multiply(executor_, dy_transposed, x_transposed, {}, back.dweight, /*accumulate=*/true);
        if (back.dbias) executor_.run(ops::SumRows{back.dy, {}, back.dbias});
      };
}

// Each expert is a layer of its own, as in Transformer Engine. That needs their loads on the host.
LowPrecision::Backward LowPrecision::run_experts(Pass& pass, const Node& node, const ops::Linear& op) const {
  std::vector<int32_t> offsets(op.expert_offsets.width, static_cast<int32_t>(op.x.rows));
  offsets[0] = 0;
  executor_.read(op.expert_offsets, [&](const std::byte* values) {
    std::copy_n(reinterpret_cast<const int32_t*>(values), offsets.size(), offsets.begin());
  });
  executor_.synchronize();

  // A product has whole multiples of rows, so it goes through a matrix of its own.
  const auto multiply_rows = [this](const Codes& a, const Codes& b, const Tensor& bias, const Tensor& padded,
                                    const Tensor& out, bool adds) {
    Codes::multiply(executor_, a, b, bias, padded.slice_rows(0, round_up(out.rows, kScaledRowMultiple)),
                    /*accumulate=*/false);
    executor_.run(ops::Add{padded.slice_rows(0, out.rows), adds ? out : Tensor(), out});
  };
  const int64_t outputs = op.y.width, most_rows = round_up(op.x.rows, kScaledRowMultiple);
  ExpertRows x(executor_, scheme_, Operand::input, op.x, most_rows),
      weight(executor_, scheme_, Operand::weight, op.weight, outputs);
  const Array y = executor_.allocate({op.y.dtype, most_rows, 1, outputs});
  for_each_busy_expert(offsets, [&](int64_t e, int64_t first, int64_t count) {
    x.encode(first, count, /*with_plain=*/true, /*with_transposed=*/false);
    weight.encode(e * outputs, outputs, /*with_plain=*/true, /*with_transposed=*/false);
    multiply_rows(x.plain, weight.plain, op.bias ? op.bias.slice_rows(e, 1) : Tensor(), y,
                  op.y.slice_rows(first, count), false);
  });

  return [this, offsets, multiply_rows, outputs, most_rows,
          seed = pass.task.seed - node.index](const ops::LinearBackward& back) {
    const ops::Linear& f = back.forward;
    ExpertRows input(executor_, scheme_, Operand::input, f.x, most_rows),
        dy(executor_, scheme_, Operand::gradient, back.dy, most_rows);
    ExpertRows matrix(executor_, scheme_, Operand::weight, f.weight, outputs);
    const Array dx = executor_.allocate({f.x.dtype, most_rows, 1, f.x.width});
    for_each_busy_expert(offsets, [&](int64_t e, int64_t first, int64_t count) {
      dy.encode(first, count, static_cast<bool>(back.dx), static_cast<bool>(back.dweight), seed + (e << 32));
      if (back.dx) {
        matrix.encode(e * outputs, outputs, /*with_plain=*/false, /*with_transposed=*/true);
        multiply_rows(dy.plain, matrix.transposed, {}, dx, back.dx.slice_rows(first, count), back.accumulate);
      }
      if (!back.dweight) return;
      input.encode(first, count, /*with_plain=*/false, /*with_transposed=*/true);
      Codes::multiply(executor_, dy.transposed, input.transposed, {}, back.dweight.slice_rows(e * outputs, outputs),
                      /*accumulate=*/true);
    });
    if (back.dbias) executor_.run(ops::SumRows{back.dy, f.expert_offsets, back.dbias});
  };
}

void LowPrecision::forget_codes() {
  for (auto& [node, layer] : layers_) {
    if (layer.matrix->trainable || delayed_scales) layer.weight = {};
  }
}

void LowPrecision::end_step(Collectives& collectives) {
  forget_codes();
  if (delayed_scales) delayed_scales->end_step(collectives);
}

void LowPrecision::forget_step() {
  if (!delayed_scales) return;
  forget_codes();  // so that the weights' magnitudes are noted again
  delayed_scales->drop_latest();
}

}  // namespace mbridge::graph
