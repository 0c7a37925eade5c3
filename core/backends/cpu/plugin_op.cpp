// A plugin's own op, on this back end's threads and matrix product.
#include <mutex>

#include "core/backends/cpu/context.hpp"
#include "core/backends/plugin_kernels.hpp"
#include "core/base/log.hpp"
#include "core/registry/host.hpp"

namespace mbridge::cpu {
namespace {

DType dtype_of(int32_t raw) { return raw == MB_BF16 ? DType::bf16 : DType::f32; }
Tensor matrix_of(const mb_tensor& t) { return {t.data, dtype_of(t.dtype), t.rows, 1, t.width, t.row_stride, t.width}; }

void run_tasks(const mb_run* run, int64_t count, void (*task)(void*, int64_t, int32_t), void* data) {
  static_cast<Context*>(run->host)->parallel(count, [=](int64_t index, int thread) { task(data, index, thread); });
}

void run_product(const mb_run* run, int32_t thread, const mb_product* given) {
  const mb_product p = read_sized(given);
  multiply({{matrix_of(p.a), p.transpose_a != 0},
            {matrix_of(p.b), p.transpose_b != 0},
            matrix_of(p.out),
            dtype_of(p.precision),
            p.accumulate != 0,
            static_cast<float>(p.scale)},
           static_cast<Context*>(run->host)->packing_space(thread));
}

void warn_once(const std::string& op) {
  static std::mutex mutex;
  static std::set<std::string> warned;
  const std::lock_guard lock(mutex);
  if (warned.insert(op).second) log::warning("{} has no CPU kernel, so its slow reference runs", op);
}

}  // namespace

template <>
void compute(Context& context, const ops::PluginOp& op) {
  const OpDefinition& definition = *op.call->definition;
  const bool has_kernel = definition.kernels.contains(MB_CPU);
  if (!has_kernel && context.preparing()) warn_once(definition.name);
  ops::RawRun run(*op.call);
  run.threads = context.threads();
  run.parallel = run_tasks;
  run.multiply = run_product;
  run.host = &context;
  run_plugin_kernel(context, definition, has_kernel ? MB_CPU : MB_REFERENCE, run);
}

}  // namespace mbridge::cpu
