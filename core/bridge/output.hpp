#pragma once

#include <functional>

#include "core/base/json.hpp"
#include "core/base/team.hpp"
#include "core/bridge/side_files.hpp"
#include "core/formats/source.hpp"
#include "core/io/file_image.hpp"

namespace mbridge {

// Enough to keep a disk's queue full while other windows are being filled.
constexpr int kDefaultThreads = 8;
constexpr int kMaxThreads = 64;

struct OutputOptions {
  Path destination;
  bool overwrite = false;
  bool dry_run = false;
  bool show_progress = false;
  bool verify = false;  // read the result back before it is put in place
  int threads = kDefaultThreads;
};

// Everything that a job will write, planned before a byte of it is.
struct Output {
  std::string verb;
  std::shared_ptr<const Source> source;  // what the images read
  FileImages images;
  std::vector<SideFile> side_files;  // written after the images and in order, so a format's marker goes last
  std::vector<Path> inputs;          // which the output must not replace
  std::string identity;              // whatever else the images' bytes depend on

  std::function<void()> check_source;
  std::function<void(const Path& folder)> check_result;
  std::function<Json()> quantisation_report;  // complete once the images are written
};

struct Outcome {
  Path destination;
  size_t tensors = 0;
  int64_t elements = 0;
  std::vector<std::pair<std::string, uint64_t>> files;
  uint64_t bytes = 0;
  uint64_t free_bytes = 0;
  uint64_t resumed_bytes = 0;
  bool direct_io = false;
};

// Writes the output, or as much as an earlier run of the same job left to do, and puts it in place whole.
// Every rank of the team must call this with the same job.
Outcome write_output(const Output& output, const OutputOptions& options, Team& team);

}  // namespace mbridge
