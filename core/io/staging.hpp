#pragma once

#include <string>
#include <vector>

#include "core/io/file_image.hpp"

namespace mbridge {

// The hidden sibling in which an output is built, so that the destination is either absent or whole:
//
//   .NAME.partial/lock            held by the command that is at work
//                 JOB/output/     renamed to NAME at the end
//                 JOB/finished/   an empty file for each span that is on the disk
//
// JOB is a fingerprint of the source and the options, so only the same job finds the work again.
class Staging {
 public:
  Staging(const Path& destination, const std::string& job);

  const Path& destination() const { return destination_; }
  const Path& root() const { return root_; }
  Path output() const { return job_ / "output"; }

  // Refuses a destination that is occupied, cannot be renamed into place, or holds one of the inputs.
  void check_destination(bool overwrite, const std::vector<Path>& inputs) const;
  uint64_t free_bytes() const;
  uint64_t bytes_held() const;  // by the output so far

  // Takes the lock and clears away other jobs' remains. One process does this; all may then use the journal.
  void claim();
  bool claimed() const { return static_cast<bool>(lock_); }

  std::vector<Span> finished_spans(const FileImages& images) const;
  void record(const std::vector<Span>& spans) const;

  // Finishes a clean-up that a kill cut short. Unfinished work is left alone.
  void sweep();

  // Whether this job was stopped after it had put its output in place.
  bool already_committed() const;
  void commit(bool overwrite);
  void discard() noexcept;

 private:
  void lock();

  Path destination_;
  Path root_;
  Path job_;
  Descriptor lock_;
};

}  // namespace mbridge
