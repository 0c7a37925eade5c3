#pragma once

#include <cstdlib>

#include "core/base/error.hpp"
#include "core/io/file.hpp"

namespace mbridge {

// A new folder under TMPDIR, which goes with all that it holds.
class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = (std::filesystem::temp_directory_path() / "mbridge-XXXXXX").string();
    if (mkdtemp(name.data()) == nullptr) fail_errno("cannot create {}", name);
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const Path& path() const { return path_; }

 private:
  Path path_;
};

}  // namespace mbridge
