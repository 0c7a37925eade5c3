#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace mbridge::hub {

// One file of a commit. Its path and hashes were checked when it was parsed, so they are safe as file names.
struct RepoFile {
  std::string path;
  uint64_t size = 0;
  std::string git_sha1;
  std::string lfs_sha256;  // empty unless the file is in Git LFS
  std::string xet_hash;    // only passed on, for huggingface_hub

  const std::string& blob_name() const { return lfs_sha256.empty() ? git_sha1 : lfs_sha256; }
};

using Listing = std::map<std::string, RepoFile>;  // by path
using RepoFiles = std::vector<RepoFile>;

}  // namespace mbridge::hub
