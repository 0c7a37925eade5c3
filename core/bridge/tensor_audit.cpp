#include "core/bridge/tensor_audit.hpp"

#include "core/base/text.hpp"

namespace mbridge {

bool TensorAudit::expect(const std::string& name, const Dims& shape) {
  const std::optional<size_t> found = stored_.find(name);
  if (!found) {
    missing(name);
    return false;
  }
  const bool fits = stored_.tensor(*found).shape == shape;
  if (!fits && !accounted_[*found]) misshapen(*found, shape);
  account_for(*found);
  return fits;
}

void TensorAudit::misshapen(size_t tensor, const Dims& expected) {
  const TensorInfo& found = stored_.tensor(tensor);
  misshapen_.push_back(fmt::format("{} is {} in {}, not {}", found.name, to_string(found.shape), stored_.origin(tensor),
                                   to_string(expected)));
  account_for(tensor);
}

void TensorAudit::conclude(const std::string& checkpoint, const std::string& authority,
                           const std::string& advice) const {
  std::vector<std::string> extra;
  for (size_t i = 0; i < accounted_.size(); ++i) {
    if (!accounted_[i]) extra.push_back(stored_.tensor(i).name);
  }
  std::string problems;
  if (!missing_.empty()) problems += "\n  missing: " + list_some(missing_);
  if (!extra.empty()) problems += "\n  not part of such a model, and not dropped unasked: " + list_some(extra);
  if (!misshapen_.empty()) problems += "\n  misshapen: " + list_some(misshapen_, 4);
  if (!problems.empty()) fail("the tensors of {} do not fit {}:{}\n{}", checkpoint, authority, problems, advice);
}

void require_plain_floats(const Source& stored) {
  for (size_t i = 0; i < stored.tensors().size(); ++i) {
    const TensorInfo& tensor = stored.tensor(i);
    if (is_plain_float(tensor.dtype)) continue;
    fail(
        "{} is {} in {}, and only bfloat16, float16 and float32 weights can be converted, unless a Hugging Face "
        "quantization_config says how to decode them.",
        tensor.name, name_of(tensor.dtype), stored.origin(i));
  }
}

}  // namespace mbridge
