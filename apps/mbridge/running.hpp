#pragma once

#include "apps/mbridge/merge_lora.hpp"
#include "core/graph/device/backend.hpp"

// What the commands that run a model share.
namespace mbridge::app {

void add_device_flag(Command& command, std::string& device);

// A model of any format, with any adapter merged in as it is read.
struct RunningFlags {
  std::string name;
  std::string adapter;
  CommonFlags common;
  ModelFlags model;
  AdapterFlags adapter_flags;
  std::string device = "auto";

  void add_to(Command& command);
  Model open(const Registry& registry);
  Path tokenizer_folder;  // once it is open
  DType dtype(const Model& opened) const;
  std::unique_ptr<Backend> backend() const;
};

}  // namespace mbridge::app
