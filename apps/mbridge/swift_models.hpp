#pragma once

#include "apps/mbridge/swift_flags.hpp"
#include "core/io/file.hpp"

namespace mbridge::app::swift {

constexpr const char* kArgumentsFile = "args.json";

// What --model, --mcore_model, --adapters and --mcore_adapter name, completed from a checkpoint's args.json.
struct Models {
  explicit Models(Flags& flags);

  std::string model;
  std::string revision;
  std::string mcore_model;  // an iteration's folder
  std::string adapter;      // a PEFT adapter, or an iteration's folder
  bool adapter_is_mcore = false;

  Path checkpoint;                      // the named folder that has an args.json, if any
  Json saved = Json::object();          // that file
  Json config = Json::object();         // Hugging Face's, if it is known
  std::string short_name;               // for default output folders
  bool needs_model_for_config = false;  // ms-swift's own checkpoints do not say what they hold

  bool takes_images() const { return config.contains("vision_config"); }
  const Json& text_setting(const char* key) const;

  // ms-swift builds multi-token prediction layers only if it is asked to.
  bool keeps_mtp(Flags& flags) const;

  // The name under which our commands read the whole model. One that lacks its config is first exported to `copy`.
  std::string base(const Path& copy, bool drops_mtp, std::vector<Words>& steps) const;

  void add_revision(Words& command) const;
  void add_to(Json& arguments) const;
};

// The iteration that the folder's tracker names, which is the one that ms-swift loads.
std::string iteration_in(const std::string& folder);

// The one adapter that either flag names, or nothing.
std::string adapter_of(Flags& flags, const char* peft_flag, const char* mcore_flag);

}  // namespace mbridge::app::swift
