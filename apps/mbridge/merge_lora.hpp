#pragma once

#include "apps/mbridge/job.hpp"
#include "core/bridge/adapters/jobs.hpp"

// What the commands that take an adapter share.
namespace mbridge::app {

struct AdapterFlags {
  std::string alpha;
  bool other_base = false;

  void add_to(Command& command);
  AdapterOptions options(const ModelOptions& model, const OutputOptions& output) const;
};

// --iteration is the adapter's, and --hf-revision the base's.
Checkpoint open_adapter_checkpoint(const std::string& name, const CommonFlags& flags);
Model open_base(const std::string& name, const ConversionFlags& flags, ModelOptions options, const Registry& registry);

struct Merge {
  Checkpoint adapter;
  Model base;
  AdapterOptions adapter_options;
  ConversionOptions options;
  bool to_megatron = false;

  void run(Team& team, const JobReport& report) &&;
};

}  // namespace mbridge::app
