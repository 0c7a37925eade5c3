#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "core/io/hub/listing.hpp"

namespace mbridge::hub {

// One model's place in the cache, laid out as huggingface_hub does it.
class Cache {
 public:
  Cache(std::filesystem::path root, const std::string& id);

  const std::filesystem::path& root() const { return root_; }
  std::filesystem::path snapshot(const std::string& commit) const { return model_ / "snapshots" / commit; }
  std::filesystem::path blob(const RepoFile& file) const { return model_ / "blobs" / file.blob_name(); }
  std::filesystem::path partial_blob(const RepoFile& file) const { return blob(file) += ".incomplete"; }
  std::filesystem::path lock(const RepoFile& file) const;

  // Writing these is a convenience, and only warns if it fails: a read-only cache still serves what it has.
  std::optional<std::string> read_ref(const std::string& revision) const;
  void write_ref(const std::string& revision, const std::string& commit) const;
  std::optional<Listing> read_listing(const std::string& commit) const;
  void write_listing(const std::string& commit, const Listing& listing) const;

  // A file of the wrong size is an error. It may be the user's edit, so it is neither trusted nor replaced.
  bool has_file(const std::string& commit, const RepoFile& file) const;
  bool has_blob(const RepoFile& file) const;

  void create_folders() const;
  void link(const std::string& commit, const RepoFile& file) const;

 private:
  std::filesystem::path listing_path(const std::string& commit) const { return model_ / "trees" / (commit + ".json"); }

  std::filesystem::path root_;
  std::filesystem::path model_;
  std::filesystem::path locks_;
};

}  // namespace mbridge::hub
