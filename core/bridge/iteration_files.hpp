#pragma once

#include "core/base/json.hpp"
#include "core/bridge/megatron_keys.hpp"
#include "core/bridge/model.hpp"
#include "core/bridge/output.hpp"
#include "core/formats/torch_dist_writer.hpp"

namespace mbridge {

// What an iteration holds besides its tensors.
struct IterationFiles {
  std::vector<SideFile> carried;  // Hugging Face's
  Json provenance;
  std::string run_config;           // none is written if it is empty
  Json arguments = Json::object();  // scalars among them are saved as the run's
};

// The keys of a whole model, and their dtype. `wanted` is for those that may be narrowed.
KeyPlan plan_model_keys(const ModelConfig& config, const Description& description, bool swift_tower = false);
DType key_dtype(DType natural, std::optional<DType> wanted, uint32_t flags);

// For a whole model whose weights are mostly of this dtype. `layout` is what an export should restore.
IterationFiles model_iteration_files(const Model& model, DType dtype, const HfLayout& layout, Json provenance);

void add_extra_states(const KeyPlan& plan, torch_dist::Writer& writer);

// In the order in which to write them. `folder` is empty, or ends in a slash.
std::vector<SideFile> side_files_of(const IterationFiles& files, const std::string& folder, int64_t iteration,
                                    const torch_dist::Index& index);

// Lays out a run folder with one `torch_dist` iteration, whose keys are the tensors of `output.source`.
void add_iteration(const KeyPlan& plan, const IterationFiles& files, const OutputOptions& options, Output& output);

}  // namespace mbridge
