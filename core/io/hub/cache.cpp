#include "core/io/hub/cache.hpp"

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/io/hub/documents.hpp"
#include "core/io/hub/names.hpp"
#include "core/io/hub/open_file.hpp"

namespace mbridge::hub {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kRefLimit = 4096;

// The standard mark that tells backup programs to skip a folder.
constexpr std::string_view kCacheTag = "Signature: 8a477f597d28d172789f06886806bc55\n";

std::string folder_name(const std::string& id) {
  std::string name = "models";
  for (const std::string& part : split(id, '/')) name += "--" + part;
  return name;
}

void try_to_record(const fs::path& path, std::string_view text) {
  try {
    replace_text(path, text);
  } catch (const std::runtime_error& error) {
    log::warning("{} is not updated: {}", path.string(), error.what());
  }
}

bool is_present(const fs::path& path, const RepoFile& file) {
  if (!fs::exists(path)) return false;
  if (const uint64_t size = fs::file_size(path); size != file.size) {
    fail("the cached {} has {} bytes, but the hub's has {}: it was edited or damaged. Delete {} to download it again.",
         file.path, size, file.size, fs::canonical(path).string());
  }
  return true;
}

}  // namespace

Cache::Cache(fs::path root, const std::string& id)
    : root_(std::move(root)), model_(root_ / folder_name(id)), locks_(root_ / ".locks" / folder_name(id)) {}

fs::path Cache::lock(const RepoFile& file) const { return locks_ / (file.blob_name() + ".lock"); }

std::optional<std::string> Cache::read_ref(const std::string& revision) const {
  const fs::path path = model_ / "refs" / revision;
  if (!fs::is_regular_file(path)) return std::nullopt;
  const std::string commit(trim(read_text(path, kRefLimit)));
  return is_sha1(commit) ? std::optional(commit) : std::nullopt;
}

void Cache::write_ref(const std::string& revision, const std::string& commit) const {
  try_to_record(model_ / "refs" / revision, commit);
}

std::optional<Listing> Cache::read_listing(const std::string& commit) const {
  const fs::path path = listing_path(commit);
  if (!fs::exists(path)) return std::nullopt;
  try {
    return parse_cached_listing(read_text(path, kDocumentLimit), path.string());
  } catch (const Error& error) {
    // In a shared cache this is routine: huggingface_hub makes the file readable by its owner alone.
    log::debug("ignoring the cached list of files: {}", error.what());
    return std::nullopt;
  }
}

void Cache::write_listing(const std::string& commit, const Listing& listing) const {
  try_to_record(listing_path(commit), format_cached_listing(listing));
}

bool Cache::has_file(const std::string& commit, const RepoFile& file) const {
  return is_present(snapshot(commit) / file.path, file);
}

bool Cache::has_blob(const RepoFile& file) const { return is_present(blob(file), file); }

void Cache::create_folders() const {
  for (const fs::path& folder : {model_ / "blobs", locks_}) {
    std::error_code error;
    fs::create_directories(folder, error);
    if (error) fail("cannot create {}: {}. HF_HUB_CACHE chooses another cache.", folder.string(), error.message());
  }
  if (const fs::path tag = root_ / "CACHEDIR.TAG"; !fs::exists(tag)) try_to_record(tag, kCacheTag);
}

void Cache::link(const std::string& commit, const RepoFile& file) const {
  if (has_file(commit, file)) return;
  const fs::path path = snapshot(commit) / file.path;
  fs::create_directories(path.parent_path());
  fs::remove(path);  // a link whose target is gone
  fs::create_symlink(blob(file).lexically_relative(path.parent_path()), path);
}

}  // namespace mbridge::hub
