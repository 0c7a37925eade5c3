#pragma once

#include <string>
#include <vector>

#include "core/formats/source.hpp"

namespace mbridge {

// Holds what a checkpoint stores against what its config implies. Every stored tensor must be used, or dropped by a
// stated rule, and every problem is reported by name.
class TensorAudit {
 public:
  explicit TensorAudit(const Source& stored) : stored_(stored), accounted_(stored.tensors().size()) {}

  // Returns whether the tensor is stored with this shape.
  bool expect(const std::string& name, const Dims& shape);
  void missing(const std::string& name) { missing_.push_back(name); }
  void misshapen(size_t tensor, const Dims& expected);
  void account_for(size_t tensor) { accounted_[tensor] = true; }

  const std::vector<std::string>& missing_names() const { return missing_; }

  // `authority` is where the expectations came from.
  void conclude(const std::string& checkpoint, const std::string& authority, const std::string& advice) const;

 private:
  const Source& stored_;
  std::vector<bool> accounted_;
  std::vector<std::string> missing_;
  std::vector<std::string> misshapen_;
};

// Quantised weights must never be taken for plain numbers.
void require_plain_floats(const Source& stored);

}  // namespace mbridge
