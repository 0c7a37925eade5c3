#pragma once

#include "apps/mbridge/command.hpp"
#include "core/bridge/conversion.hpp"
#include "core/bridge/parallel_sizes.hpp"

// The flags that several commands share, and what they mean to the core.
namespace mbridge::app {

struct CommonFlags {
  bool json = false;
  bool no_progress = false;
  int64_t threads = kDefaultThreads;
  int64_t iteration = -1;
  std::string revision;
  std::vector<std::string> plugin_paths;

  void add_to(Command& command, bool runs_model = false);             // then threads compute, and 0 means all cores
  Location location(const std::string& name, Need need) const;        // for the model that the job reads
  Location other_location(const std::string& name, Need need) const;  // takes no iteration
};

struct ModelFlags {
  std::vector<std::string> settings;
  std::string model_type;
  bool drop_mtp = false;
  std::string dtype;  // a flag only of conversions

  void add_to(Command& command);
  ModelOptions options() const;
};

struct OutputFlags {
  std::string destination;
  bool overwrite = false;
  bool dry_run = false;
  bool verify = false;

  void add_to(Command& command);
  ConversionOptions options(const CommonFlags& common) const;
  Need need() const { return dry_run ? Need::headers : Need::weights; }
};

// Those of import and export.
struct ConversionFlags {
  CommonFlags common;
  ModelFlags model;
  OutputFlags output;
  std::string quantise;
  std::string source;
  ParallelSizes sizes;

  void add_to(Command& command);
  void add_all_but_quantise(Command& command);
  ConversionOptions options() const;
};

}  // namespace mbridge::app
