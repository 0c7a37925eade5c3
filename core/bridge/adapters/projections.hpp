#pragma once

#include "core/bridge/model.hpp"

// The Hugging Face matrices of a model, and the rows of Megatron's parameters that they are.
namespace mbridge {

// Consecutive rows of a parameter, which are every `hf_step`-th output of a Hugging Face matrix.
struct Band {
  uint32_t tensor;
  uint32_t parameter;
  int32_t expert;
  int32_t row;
  int32_t rows;
  int32_t hf_row;
  int32_t hf_step;
  bool transposed;  // the Hugging Face matrix is [in, out]
};

class Projections {
 public:
  explicit Projections(Description description);

  const Description& description() const { return description_; }
  const TensorInfo& tensor(size_t index) const { return description_.hf_tensors()[index]; }
  std::optional<size_t> find(std::string_view name) const;
  std::vector<size_t> tensors_under(const std::string& module) const;  // in the order of the description

  // Both are in the order of experts and rows. A tensor that is not made of whole rows of one parameter has none.
  std::vector<Band> of_tensor(size_t tensor) const;
  std::vector<Band> of_parameter(size_t parameter) const;

  // The outputs of a tensor that has bands; of one expert, if it holds all.
  int64_t outputs(const Band& band) const;

 private:
  void add_bands(const Piece& piece);

  Description description_;
  std::vector<Band> bands_;        // by tensor
  std::vector<uint32_t> by_name_;  // tensors
};

// The model under other forms of its Hugging Face files. Those that are not given take their usual value.
Description describe_with(const ModelConfig& config, const Forms& forms);

// Changes one form after another, as long as that lowers the number of `misfits`.
Projections fit_forms(const ModelConfig& config, Description start,
                      const std::function<size_t(const Projections&)>& misfits);

// "model.layers.3.mlp.up_proj.weight" is in the module "model.layers.3.mlp.up_proj", whose leaf is "up_proj".
std::string module_of(std::string_view tensor);
std::string leaf_of(std::string_view name);

// Null unless the plugin lets this Megatron module be adapted.
const Architecture::LoraTarget* lora_target_of(const Architecture& architecture, const std::string& module);

// PEFT adapts a loaded model, whose fused experts transformers has turned to [E, out, in] if it had to.
constexpr const char* kTransposedExperts = "transposed_experts";
Description as_loaded(const Model& model);

// The name with a star for each number, which is the same in all layers.
std::string family_of(std::string_view name);

}  // namespace mbridge
