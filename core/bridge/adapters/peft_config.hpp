#pragma once

#include <memory>

#include "core/base/json.hpp"
#include "core/io/file.hpp"

namespace mbridge {

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kBaseLayer = ".base_layer";  // what PEFT calls a module that it has wrapped

// The names of a module's tensors in PEFT's files. The embedding's factors are the transposes of a linear layer's.
struct PeftSuffixes {
  std::string_view a;
  std::string_view b;
};
constexpr PeftSuffixes kLinearSuffixes{".lora_A.weight", ".lora_B.weight"};
constexpr PeftSuffixes kEmbeddingSuffixes{".lora_embedding_A", ".lora_embedding_B"};
constexpr std::string_view kMagnitudeSuffix = ".lora_magnitude_vector";

// adapter_config.json.
class PeftConfig {
 public:
  // Refuses whatever is not W + s * B * A, or DoRA on top of it.
  explicit PeftConfig(const Path& folder);
  ~PeftConfig();

  const std::string& origin() const { return origin_; }
  const std::string& text() const { return text_; }
  const Json& operator[](const std::string& key) const { return member(json_, key); }
  Json record() const;

  // `name` is a module's, or a parameter's if that is what the config targets.
  int64_t rank(const std::string& name) const;
  double scale(const std::string& name) const;

  bool targets_parameter(const std::string& name) const { return lists("target_parameters", name); }

  // With ensure_weight_tying, one end of a tied model may stand for both.
  bool saves_in_full(const std::string& module) const {
    return lists("modules_to_save", module) && !truthy((*this)["ensure_weight_tying"]);
  }

  // Whether a list of targets, with nothing to narrow it, asks for the module.
  bool surely_targets(const std::string& module) const;

  // Whether the writer took a fused [experts, out, in] tensor for [experts, in, out]. Nothing if its version leaves
  // that open.
  std::optional<bool> swaps_expert_factors() const;

 private:
  class Patterns;
  bool lists(const char* key, const std::string& name) const;

  std::string origin_;
  std::string text_;
  Json json_;
  std::unique_ptr<Patterns> ranks_;
  std::unique_ptr<Patterns> alphas_;
};

}  // namespace mbridge
