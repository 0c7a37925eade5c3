#include "core/io/hub/inventory.hpp"

#include "core/io/hub/selection.hpp"

namespace mbridge::hub {
namespace {

namespace fs = std::filesystem;

// Clients that fetch file by file leave no listing, so the folder has to speak for itself.
Listing list_folder(const fs::path& folder) {
  Listing listing;
  if (!fs::is_directory(folder)) return listing;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    const std::string path = entry.path().lexically_relative(folder).string();
    if (entry.is_regular_file()) listing[path] = {.path = path, .size = entry.file_size()};
  }
  return listing;
}

}  // namespace

Inventory take_inventory(const Cache& cache, const std::string& commit, bool weights) {
  const fs::path folder = cache.snapshot(commit);
  std::optional<Listing> recorded = cache.read_listing(commit);
  Inventory inventory{.listed = recorded.has_value()};
  const Listing listing = recorded ? std::move(*recorded) : list_folder(folder);

  if (!has_config(listing)) inventory.missing.emplace_back("config.json");
  for (const RepoFile& file : side_files(listing)) {
    if (cache.has_file(commit, file)) continue;
    (is_essential(file) ? inventory.missing : inventory.missing_extras).push_back(file.path);
  }
  if (!weights) return inventory;

  const RepoFile* entry = weights_entry(listing);
  if (entry == nullptr || !cache.has_file(commit, *entry)) {
    inventory.missing.push_back(entry == nullptr ? "the weights" : entry->path);
    return inventory;
  }
  for (const std::string& name : weight_names(*entry, folder)) {
    if (!listing.contains(name) || !cache.has_file(commit, listing.at(name))) inventory.missing.push_back(name);
  }
  return inventory;
}

}  // namespace mbridge::hub
