#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/mapping.hpp"
#include "mbridge/abi.h"

namespace mbridge {

// The sides of a description's mapping.
constexpr int kHf = MB_HF;
constexpr int kMegatron = MB_MEGATRON;

// What Megatron needs to know of a parameter besides its name and shape. See mb_parameter.
struct ParameterTraits {
  struct Section {
    int64_t rows;
    std::string name;
  };

  std::string other_name;
  int parallel_axis = -1;
  uint32_t flags = 0;
  std::vector<Section> sections;
  double offset = 0;  // Megatron's value less Hugging Face's

  bool has(uint32_t flag) const { return (flags & flag) != 0; }
  int row_axis() const { return has(MB_EXPERTS) ? 1 : 0; }
};

// The optional forms of Hugging Face files, such as fused experts, and whether a model has each.
using Forms = std::map<std::string, bool>;

// One step of a forward pass, as the plugin gave it. See mb_op.
struct DescribedOp {
  std::string name;
  std::string place;
  std::vector<int32_t> inputs;
  std::vector<int32_t> parameters;
  std::map<std::string, std::vector<double>> options;
};

// What a plugin says of one model. Dtypes come from the files, not from here.
struct Description {
  struct Copy {
    uint32_t tensor;
    uint32_t original;
  };
  struct Module {
    std::string name;
    int64_t experts;
    bool outside_engine;
  };
  struct Images {
    int32_t token;        // the placeholder
    int64_t patch_width;  // the values in a patch
    int64_t merge;        // a token stands for merge x merge patches
  };

  std::shared_ptr<Mapping> mapping = std::make_shared<Mapping>();  // copies have no pieces
  std::vector<ParameterTraits> traits;                             // by Megatron parameter
  std::vector<Copy> copies;
  std::vector<std::string> derived;
  std::vector<Module> modules;
  Forms forms;
  std::optional<Images> images;  // if the model takes them
  std::shared_ptr<std::vector<DescribedOp>> ops = std::make_shared<std::vector<DescribedOp>>();

  const std::vector<TensorInfo>& hf_tensors() const { return mapping->tensors[kHf]; }
  const std::vector<TensorInfo>& parameters() const { return mapping->tensors[kMegatron]; }
};

// Fails unless each element on either side, copies apart, lies in exactly one piece.
void check_coverage(const Description& description);

}  // namespace mbridge
