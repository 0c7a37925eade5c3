#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "core/io/file.hpp"

namespace mbridge {

// The files of one checkpoint. There may be thousands, so only the latest few stay open.
class FileSet {
 public:
  // Notes the file as it is now. Call this before any thread reads.
  uint32_t add(const Path& path);

  const Path& path(uint32_t file) const { return entries_[file].path; }
  uint64_t size(uint32_t file) const { return entries_[file].stamp.size; }
  size_t count() const { return entries_.size(); }

  std::shared_ptr<const InputFile> open(uint32_t file) const;

  // Fails if a file was rewritten since it was added, as what was read may then mix two versions.
  void require_unchanged() const;

  // Text that differs once any of the files has changed.
  std::string identity() const;

 private:
  struct Entry {
    Path path;
    FileStamp stamp;
    std::shared_ptr<const InputFile> open;
    bool read_since_check = false;
  };

  mutable std::mutex mutex_;
  mutable std::vector<Entry> entries_;
  mutable std::deque<uint32_t> open_order_;
};

}  // namespace mbridge
