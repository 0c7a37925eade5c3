#pragma once

#include "core/bridge/checkpoint.hpp"
#include "core/registry/architecture.hpp"

// mbridge.json, in which every output says where it came from. See docs/formats.md.
namespace mbridge {

// Null if the folder has none.
Json read_provenance(const Path& folder);

// It holds no time or host, so the same job always gives the same bytes.
Json make_provenance(const std::string& command, const Checkpoint& source, const Architecture* architecture,
                     const Json& options);

// How the Hugging Face files that were imported stored the model, so that an export can do the same.
struct HfLayout {
  Forms forms;
  std::optional<DType> dtype;  // of most tensors
  std::map<std::string, DType> other_dtypes;

  static HfLayout of_files(const Source& stored, Forms forms);
  static HfLayout from_provenance(const Json& provenance);
  void add_to(Json& provenance) const;

  std::optional<DType> dtype_of(const std::string& tensor) const;
};

}  // namespace mbridge
