#include "core/train/servers/shared_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/io/crc.hpp"

namespace mbridge::servers {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPrefix = "mbridge-sync-";
constexpr const char* kMarker = "written-by-mbridge";

Path mark_of(const Path& root, const std::string& reader) { return root / "readers" / fingerprint(reader); }

// The marker holds the folder's own name, so a copy that a user has made is not ours.
bool is_ours(const Path& root) {
  struct stat status {};
  if (lstat(root.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid()) return false;
  try {
    return read_text(root / kMarker) == root.filename().string();
  } catch (const Error&) {
    return false;  // it has none, or another process has just removed it
  }
}

std::vector<Path> folders_in(const Path& parent) {
  std::vector<Path> roots;
  for (const std::string& name : list_folder(parent)) {
    if (name.starts_with(kPrefix) && is_ours(parent / name)) roots.push_back(parent / name);
  }
  return roots;
}

bool is_read(const Path& root) { return fs::exists(root / "readers") && !fs::is_empty(root / "readers"); }

// Anything else in it is a user's, and keeps the folder itself.
void remove_if_unused(const Path& root) {
  const Descriptor lock(open((root / kMarker).c_str(), O_RDWR | O_CLOEXEC));
  if (!lock) return;
  // On a file system with no locks, only the list of readers shows that the writing is over.
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || !fs::exists(root / "readers"))) return;
  if (is_read(root)) return;
  for (const char* name : {"weights", ".weights.partial", "readers", kMarker}) fs::remove_all(root / name);
}

void sweep(const Path& parent) noexcept {
  try {
    for (const Path& root : folders_in(parent)) {
      remove_if_unused(root);
      rmdir(root.c_str());
    }
  } catch (const std::exception& error) {
    log::warning("the folders of earlier syncs in {} cannot be removed: {}", parent.string(), error.what());
  }
}

}  // namespace

Path SharedFolder::resolve(const Path& parent) {
  return fs::absolute(parent.empty() ? fs::temp_directory_path() : parent);
}

SharedFolder::SharedFolder(const Path& parent) {
  fs::create_directories(resolve(parent));
  sweep(resolve(parent));
  std::random_device random;
  root_ = resolve(parent) / fmt::format("{}{:08x}{:08x}", kPrefix, random(), random());
  if (mkdir(root_.c_str(), parent.empty() ? 0700 : 0777) != 0) fail_errno("cannot create {}", root_.string());
  lock_ = Descriptor(open((root_ / kMarker).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock_) fail_errno("cannot write in {}", root_.string());
  flock(lock_.get(), LOCK_EX);
  const std::string name = root_.filename();
  write_at(lock_, root_ / kMarker, 0, std::as_bytes(std::span(name)));
}

SharedFolder::~SharedFolder() {
  mkdir((root_ / "readers").c_str(), 0777);
  lock_ = Descriptor();
  sweep(root_.parent_path());
}

bool SharedFolder::has_readers() const { return is_read(root_); }

void SharedFolder::add_reader(const std::string& reader) const { write_file(mark_of(root_, reader), reader + "\n"); }

void SharedFolder::remove_reader(const std::string& reader) const { unlink(mark_of(root_, reader).c_str()); }

void SharedFolder::release_earlier(const std::string& reader) const {
  for (const Path& root : folders_in(root_.parent_path())) {
    if (root != root_) unlink(mark_of(root, reader).c_str());
  }
}

}  // namespace mbridge::servers
