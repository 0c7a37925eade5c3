#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "mbridge/abi.h"

namespace mbridge {

// A plugin's own op. See mb_op_definition.
struct OpDefinition {
  std::string name;
  void* user = nullptr;
  size_t inputs = 0;
  std::vector<int32_t> parameter_starts;
  decltype(mb_op_definition::sizes) sizes = nullptr;
  std::map<int32_t, mb_kernel> kernels;  // by device
  std::vector<std::string> cases;
};

using OpDefinitions = std::map<std::string, std::shared_ptr<const OpDefinition>>;

}  // namespace mbridge
