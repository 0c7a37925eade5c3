#pragma once

#include "core/bridge/model.hpp"
#include "core/bridge/output.hpp"

// The plans of the jobs that write a checkpoint. What they are given must outlive them.
namespace mbridge {

struct ConversionOptions {
  std::optional<DType> dtype;  // otherwise each tensor keeps its own
  std::string quantise;        // a format for an export, or "source"; empty for plain weights
  uint64_t max_shard_bytes = 5'000'000'000;
  Json recorded = Json::object();  // the user's options, for the provenance
  OutputOptions output;
  bool swift_tower = false;  // for an import: a vision tower is stored as ms-swift does
};

Output plan_import(const Model& model, const ConversionOptions& options);
Output plan_export(const Model& model, const ConversionOptions& options, const std::string& verb = "export");

// A `torch_dist` checkpoint without its optimizer state. It needs no plugin.
Output plan_strip(const Checkpoint& checkpoint, const ConversionOptions& options);

// What no output may replace: the source, the files that it links to, and the other iterations of its run.
std::vector<Path> protected_paths(const Checkpoint& source);

// What import and export have in common.
Output plan_model_output(const std::string& verb, const Model& model, std::shared_ptr<const Source> source,
                         const ConversionOptions& options);

// Fails unless the written tensors are the planned ones.
void require_same_tensors(const Source& planned, const Source& written, const OutputOptions& options);

// A cast may widen a tensor whose precision matters, but never narrows one.
DType cast_dtype(DType natural, std::optional<DType> wanted, uint32_t parameter_flags);

// The config's text, with its dtype brought up to date if the weights' has changed.
std::string config_text(const Model& model, DType dtype);

}  // namespace mbridge
