#pragma once

#include <set>

#include "core/bridge/checkpoint.hpp"
#include "core/bridge/mapped_source.hpp"
#include "core/bridge/model_config.hpp"
#include "core/bridge/provenance.hpp"
#include "core/bridge/quantised/decoded_source.hpp"
#include "core/bridge/side_files.hpp"

namespace mbridge {

struct ModelOptions {
  std::optional<Checkpoint> reference;  // gives a Megatron checkpoint its config and side files
  Path tokenizer;                       // a folder whose tokenizer replaces any other
  std::vector<std::string> settings;    // KEY=VALUE: what the run really used
  std::string model_type;
  bool drop_mtp = false;
  std::optional<bool> fused_experts;  // in the Hugging Face view
  DType decoded_dtype = DType::bf16;  // of weights that are stored quantised
};

// A checkpoint of any format that a plugin has understood. It was checked from headers alone: every parameter has
// its elements, and every stored tensor is used or dropped by a stated rule.
struct Model : ModelConfig {
  Checkpoint checkpoint;
  Description description;
  std::shared_ptr<const Source> parameters;  // Megatron's, in the order of the description
  std::vector<SideFile> side_files;
  HfLayout hf_layout;

  std::optional<Checkpoint> reference;

  // Of a Hugging Face checkpoint: its tensors as plain numbers, and their decoder if they are quantised.
  std::shared_ptr<const Source> stored_values;
  quantised::Decoded decoded;
  // While `parameters` is this, the model's Hugging Face tensors are its stored values.
  std::shared_ptr<const Source> parameters_as_stored;

  // Pairs of stored values that Megatron keeps as one, and that must therefore be equal.
  std::vector<std::pair<size_t, size_t>> stored_copies;
  void require_equal_copies(int threads) const;  // reads them

  // Once it has been reshaped: the parameters that lack values, and the size of the checkpoint's own vocabulary.
  std::set<std::string> unfilled;
  std::optional<int64_t> stored_vocabulary;

  // The tensors of a Hugging Face checkpoint of the model.
  std::shared_ptr<MappedSource> hf_view() const;

  // Removes what the config and side files say of quantisation: `parameters` are always plain numbers.
  void forget_quantisation();
};

Model open_model(Checkpoint checkpoint, const ModelOptions& options, const Registry& registry);

// The two halves of open_model.
void bind_hf(Model& model, const ModelOptions& options, const Registry& registry);
void bind_megatron(Model& model, const ModelOptions& options, const Registry& registry);

// The user's choice of form wins, then what `files` hold, then what was recorded.
FormChooser form_chooser(const ModelOptions& options, const Source* files, const Forms& recorded);

}  // namespace mbridge
