#pragma once

#include "core/bridge/saved_settings.hpp"
#include "core/io/file.hpp"
#include "core/registry/registry.hpp"

namespace mbridge {

// One architecture's settings, in Hugging Face's terms and in Megatron's. Both compute the same logits.
struct ModelConfig {
  const Architecture* architecture = nullptr;
  std::string origin;  // for messages
  Json hf;
  Json raw_settings;  // as the plugin states them
  Json settings;      // normalised
  Forms forms;        // those that the translation asked about

  // Refuses a config that Megatron cannot express. `choose` knows of parts that only the files show.
  static ModelConfig read(const Path& file, const Registry& registry, const FormChooser& choose = {});

  // Finds the architecture, or the one named, whose config comes back from translation as Megatron saved it.
  static ModelConfig infer(const SavedSettings& saved, int64_t vocabulary, const std::string& model_type,
                           const Registry& registry);

  // Refuses if the run's model is not this one.
  void require_agreement(const SavedSettings& saved) const;

  void drop_mtp();
  void change_setting(const std::string& key, const Json& value);  // one of Megatron's, and what says so in `hf`
  void make_classifier(int64_t labels);

  // The file as it was read, unless `hf` has changed since.
  std::string text() const;
  bool was_read() const { return !text_as_read_.empty(); }

 private:
  void translate(const FormChooser& choose = {});

  std::string text_as_read_;
};

}  // namespace mbridge
