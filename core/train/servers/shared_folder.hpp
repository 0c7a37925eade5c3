#pragma once

#include "core/io/file.hpp"

namespace mbridge::servers {

// A new folder for one sync's files, which stays for as long as a server may read it:
//
//   PARENT/mbridge-sync-XXXXXX/written-by-mbridge   locked by the process that is at work
//                              readers/             a file for each server's model or adapter that needs it
//                              weights/
//
// A folder is removed only if it has that first file, no lock and no reader.
class SharedFolder {
 public:
  // An empty `parent` is the system's temporary folder, in which only this user can read ours.
  explicit SharedFolder(const Path& parent);
  ~SharedFolder();
  SharedFolder(const SharedFolder&) = delete;
  SharedFolder& operator=(const SharedFolder&) = delete;

  static Path resolve(const Path& parent);

  Path weights() const { return root_ / "weights"; }
  bool has_readers() const;

  void add_reader(const std::string& reader) const;
  void remove_reader(const std::string& reader) const;

  // The reader has moved on from the folders of earlier syncs, whichever process wrote them.
  void release_earlier(const std::string& reader) const;

 private:
  Path root_;
  Descriptor lock_;
};

}  // namespace mbridge::servers
