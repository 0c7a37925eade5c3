#pragma once

#include <memory>
#include <optional>

#include "core/bridge/saved_settings.hpp"
#include "core/formats/stored_source.hpp"

namespace mbridge {

// Where an import keeps the Hugging Face config and side files, inside its iteration.
constexpr const char* kCarriedFolder = "huggingface";

constexpr const char* kPeftFormat = "peft";
constexpr const char* kPeftConfigFile = "adapter_config.json";
constexpr const char* kPeftWeightsFile = "adapter_model.safetensors";

// Whether a PEFT folder will do, and which to take if it holds a model too.
enum class Wanted { model, either, adapter };

// How much of a model on the hub is needed.
enum class Need { weights, headers, side_files };

struct Location {
  std::string name;      // a folder or a hub id, as the user gave it
  std::string revision;  // for a hub id
  std::optional<int64_t> iteration;
  Need need = Need::weights;
  bool show_progress = false;
  bool prefers_megatron = false;  // if the folder holds both formats
  Wanted wanted = Wanted::model;
};

// A checkpoint as it is stored. No plugin is involved yet.
struct Checkpoint {
  std::string name;
  std::string commit;  // of a hub model
  Path folder;         // of a Megatron checkpoint, its iteration's
  std::string format;
  bool is_megatron = false;
  std::optional<int64_t> iteration;

  std::shared_ptr<const StoredSource> stored;  // null if only side files were needed, and there are no usable weights
  Path hf_folder;                              // holds config.json and the side files; empty if there is none
  SavedSettings saved;
  Json provenance;  // null unless mbridge wrote the checkpoint

  std::shared_ptr<void> scratch;  // removes a dry run's stand-ins for hub files
};

Checkpoint open_checkpoint(const Location& location);

// Just the folder, fetched from the hub if need be.
Checkpoint locate(const Location& location);

// The `args` that a `torch_dist` checkpoint saved, as plain values. Empty if it has none.
Json saved_arguments(const Checkpoint& checkpoint);

// The dtype that holds most of the elements.
DType main_dtype(const Source& source);

}  // namespace mbridge
