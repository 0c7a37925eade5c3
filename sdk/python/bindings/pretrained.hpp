#pragma once

#include "core/bridge/model.hpp"

namespace mbridge::python {

// A folder or a hub id whose config a plugin has understood. Its weights are opened only when they are needed.
struct Pretrained {
  Pretrained(std::string name, std::string revision);

  // Without weights that are at hand, it is the model that the config describes, and has no `parameters`.
  std::shared_ptr<const Model> described(bool drop_mtp) const;
  Model open(bool drop_mtp) const;

  Location location;
  Checkpoint side_files;
  ModelConfig config;
};

// Python's `Described`.
struct SharedModel : std::shared_ptr<const Model> {};

std::optional<DType> dtype_named(const std::optional<std::string>& name);

}  // namespace mbridge::python
