#pragma once

#include "core/base/json.hpp"
#include "core/bridge/megatron_keys.hpp"
#include "core/bridge/output.hpp"

namespace mbridge {

// What an imported iteration holds besides its tensors.
struct IterationFiles {
  std::vector<SideFile> carried;  // Hugging Face's
  Json provenance;
  std::string run_config;           // none is written if it is empty
  Json arguments = Json::object();  // scalars among them are saved as the run's
};

// Lays out a run folder with one `torch_dist` iteration, whose keys are the tensors of `output.source`.
void add_iteration(const KeyPlan& plan, const IterationFiles& files, const OutputOptions& options, Output& output);

}  // namespace mbridge
