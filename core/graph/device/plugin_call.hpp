#pragma once

#include <algorithm>

#include "core/base/error.hpp"
#include "core/graph/device/ops.hpp"
#include "core/registry/op_definition.hpp"

namespace mbridge::ops {

// One pass of a plugin's own op. mb_run says what each tensor is. With dy, it is the backward pass.
struct PluginCall {
  std::shared_ptr<const OpDefinition> definition;
  std::map<std::string, std::vector<double>> options;
  std::vector<Tensor> inputs, parameters;
  Documents documents;
  Tensor y, saved, state;
  Tensor dy;
  std::vector<Tensor> dinputs, dparameters;

  // Those of the result.
  int64_t heads() const { return std::ranges::max(inputs, {}, &Tensor::heads).heads; }

  // Asks the plugin, and fails if it refuses these inputs.
  mb_op_sizes sizes() const;

  PluginOp op() const { return {std::make_shared<PluginCall>(*this)}; }
};

// The call as the plugin sees it. A back end adds its own services.
class RawRun : public mb_run {
 public:
  explicit RawRun(const PluginCall& call)
      : mb_run{.struct_size = sizeof(mb_run),
               .offsets = call.documents.offsets.at<int32_t>(),
               .documents = call.documents.count(),
               .longest = call.documents.longest,
               .result = raw(call.y),
               .saved = raw(call.saved),
               .state = raw(call.state),
               .backward = call.dy ? 1 : 0,
               .result_gradient = raw(call.dy),
               .threads = 1} {
    tensors_.reserve(2 * (call.inputs.size() + call.parameters.size()));
    inputs = list(call.inputs);
    parameters = list(call.parameters);
    input_gradients = list(call.dinputs);
    parameter_gradients = list(call.dparameters);
    for (const auto& [name, values] : call.options)
      options_.push_back({name.c_str(), static_cast<int32_t>(values.size()), values.data()});
    option_count = static_cast<int32_t>(options_.size());
    options = options_.data();
  }
  RawRun(const RawRun&) = delete;

 private:
  static mb_tensor raw(const Tensor& t) {
    return {t.data, t.dtype == DType::bf16 ? MB_BF16 : MB_F32, t.rows, t.heads, t.width, t.row_stride, t.head_stride};
  }

  const mb_tensor* list(const std::vector<Tensor>& tensors) {
    const size_t first = tensors_.size();
    std::ranges::transform(tensors, std::back_inserter(tensors_), raw);
    return tensors_.data() + first;
  }

  std::vector<mb_tensor> tensors_;
  std::vector<mb_option> options_;
};

inline mb_op_sizes PluginCall::sizes() const {
  for (const Tensor& input : inputs) {
    if (heads() % input.heads != 0) fail("{} heads cannot share the {} of an input", heads(), input.heads);
  }
  const RawRun run(*this);
  mb_op_sizes found{sizeof found};
  if (const char* refusal = definition->sizes(definition->user, &run, &found)) fail("{}", refusal);
  const auto [least, most] = std::minmax({found.result_width - 1, found.saved_width, found.state_width});
  if (least < 0 || most > INT32_MAX) fail("its shape rule gives no result, or a width that cannot be");
  return found;
}

}  // namespace mbridge::ops
