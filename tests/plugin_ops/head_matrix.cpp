// A plugin of one small op, y = scale * x W with a square W for each head. Its CPU kernel is the host's matrix product.
// With the option `slip`, that kernel scales the gradient of x wrongly.
#include "mbridge/plugin.hpp"

namespace {

using namespace mbridge::sdk;

void find_sizes(const mb_run& run, mb_op_sizes& sizes) {
  sizes.result_width = run.inputs[0].width;
  if (run.parameters[0].width != sizes.result_width * sizes.result_width) throw std::runtime_error("W is not square");
}

void run_reference(const mb_run& run) {
  const mb_tensor &x = run.inputs[0], &w = run.parameters[0], &dy = run.result_gradient;
  const double scale = option(run, "scale");
  for (int64_t at = 0; at < x.rows * x.heads * x.width; ++at) {
    const int64_t n = x.width, i = at % n, h = at / n % x.heads, t = at / n / x.heads;
    double total = 0;
    for (int64_t j = 0; j < n; ++j) {
      total += run.backward != 0 ? load(dy, t, h, j) * load(w, 0, h, i * n + j)
                                 : load(x, t, h, j) * load(w, 0, h, j * n + i);
      if (run.backward == 0 || run.parameter_gradients[0].width == 0) continue;
      *address<float>(run.parameter_gradients[0], 0, h, i * n + j) +=
          static_cast<float>(scale * load(x, t, h, i) * load(dy, t, h, j));
    }
    store(run.backward != 0 ? run.input_gradients[0] : run.result, t, h, i, static_cast<float>(scale * total));
  }
}

void run_on_cpu(const mb_run& run) {
  const double scale = option(run, "scale"), slip = option(run, "slip");
  const int64_t n = run.inputs[0].width;
  parallel(run, run.inputs[0].heads, [&](int64_t h, int thread) {
    const auto own = [h](const mb_tensor& all) { return slice(all, 0, all.rows, h, 1); };
    const auto square = [&](const mb_tensor& all) { return mb_tensor{own(all).data, MB_F32, n, 1, n, n, n}; };
    const auto multiply = [&](mb_product product) {
      product.struct_size = sizeof product;
      run.multiply(&run, thread, &product);
    };
    const mb_tensor x = own(run.inputs[0]), w = square(run.parameters[0]), dy = own(run.result_gradient);
    if (run.backward == 0) return multiply({.a = x, .b = w, .out = own(run.result), .scale = scale});
    multiply({.a = dy, .b = w, .out = own(run.input_gradients[0]), .transpose_b = 1, .scale = scale + slip});
    if (run.parameter_gradients[0].width == 0) return;
    multiply({.a = x,
              .b = dy,
              .out = square(run.parameter_gradients[0]),
              .transpose_a = 1,
              .accumulate = 1,
              .scale = scale});
  });
}

}  // namespace

const mb_plugin* mb_plugin_entry(const mb_host* host) {
  const mb_kernel reference = kernel<run_reference>(MB_REFERENCE);
  const std::vector<const char*> cases{"documents=50,21 heads=3 widths=20 parameters=400 scale=0.5 slip=0 pad=3"};
  static const Plugin plugin(
      host, "head_matrix", "1.0", {{"head_matrix", "None", [](const Translation&) {}, [](const Scope&) {}}},
      {{"head_matrix.fast", 1, {MB_START_NORMAL}, find_sizes, {reference, kernel<run_on_cpu>(MB_CPU)}, cases},
       {"head_matrix.plain", 1, {MB_START_NORMAL}, find_sizes, {reference}, cases}});
  return plugin.entry();
}
