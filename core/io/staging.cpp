#include "core/io/staging.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"

namespace mbridge {
namespace fs = std::filesystem;
namespace {

constexpr const char* kLock = "lock";
constexpr const char* kDiscarded = "discarded";
constexpr const char* kCommitting = "committing";

Path resolve(const Path& destination) {
  const Path path = fs::weakly_canonical(fs::absolute(destination));
  return path.has_filename() ? path : path.parent_path();
}

bool is_mount_point(const Path& folder) {
  struct statx status {};
  return statx(AT_FDCWD, folder.c_str(), 0, 0, &status) == 0 && (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

void move(const Path& from, const Path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_errno("cannot rename {} to {}", from.string(), to.string());
}

void create_folders(const Path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw SystemError(error.value(), "cannot create " + folder.string());
}

// The output takes the place of a folder that the user may have made private, or shared with a group.
void copy_access(const Path& from, const Path& to) {
  struct stat status {};
  if (stat(from.c_str(), &status) != 0) return;
  // If the group cannot be kept, its rights must not pass to another.
  const bool same_group = chown(to.c_str(), -1, status.st_gid) == 0;
  for (const char* name : {"system.posix_acl_access", "system.posix_acl_default"}) {
    std::array<char, 65536> acl{};
    const ssize_t size = getxattr(from.c_str(), name, acl.data(), acl.size());
    if (size > 0) setxattr(to.c_str(), name, acl.data(), size, 0);
  }
  chmod(to.c_str(), (status.st_mode | S_IRWXU) & (same_group ? 07777 : 05707));
}

}  // namespace

Staging::Staging(const Path& destination, const std::string& job)
    : destination_(resolve(destination)),
      root_(destination_.parent_path() / ("." + destination_.filename().string() + ".partial")),
      job_(root_ / job) {}

void Staging::check_destination(bool overwrite, const std::vector<Path>& inputs) const {
  const std::string name = destination_.string();
  for (const Path& input : inputs) {
    if (!input.empty() && lies_under(input, destination_))
      fail("{} holds the input {}. Choose another destination.", name, input.string());
  }
  if (!fs::exists(fs::symlink_status(destination_))) return;
  if (!fs::is_directory(destination_)) fail("{} exists and is not a folder. Choose another destination.", name);
  if (is_mount_point(destination_))
    fail("{} is a mount point, so it cannot be put in place whole. Name a folder inside it.", name);
  if (fs::is_empty(destination_)) return;
  if (!overwrite)
    fail("{} exists and is not empty. Choose another destination, or pass --overwrite to replace it.", name);
  if (lies_under(fs::current_path(), destination_)) fail("{} holds the current folder, so it is not replaced", name);
  for (const std::string& entry : list_folder(destination_)) {
    if (fs::exists(destination_ / entry / "config.json") ||
        fs::exists(destination_ / entry / "latest_checkpointed_iteration.txt")) {
      fail("{} holds other models, such as {}, so it is not replaced. Name a folder inside it.", name, entry);
    }
  }
}

uint64_t Staging::free_bytes() const {
  Path existing = root_.parent_path();
  while (!fs::exists(existing)) existing = existing.parent_path();
  // Some network and FUSE file systems report no sizes at all.
  const fs::space_info space = fs::space(existing);
  return space.capacity == 0 ? UINT64_MAX : space.available;
}

uint64_t Staging::bytes_held() const {
  uint64_t bytes = 0;
  for (const auto& entry : fs::recursive_directory_iterator(output())) {
    struct stat status {};
    if (stat(entry.path().c_str(), &status) == 0) bytes += status.st_blocks * 512;
  }
  return bytes;
}

void Staging::lock() {
  const Path path = root_ / kLock;
  for (;;) {
    create_folders(root_);
    Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
    if (!file && errno == ENOENT) continue;
    if (!file) fail_errno("cannot create {}", path.string());
    if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno == EWOULDBLOCK)
        fail("another mbridge is writing {}. Wait for it, or choose another destination.", destination_.string());
      // With no locks on this file system, a folder stands in for one, and a killed command leaves it behind.
      const Path marker = root_ / "locked";
      if (!fs::create_directory(marker))
        fail("another mbridge may be writing {}. If none is, remove {}.", destination_.string(), marker.string());
    }
    // The last holder removes the file before it lets go, so ours may no longer be the one that others find.
    struct stat held {};
    struct stat named {};
    if (fstat(file.get(), &held) == 0 && stat(path.c_str(), &named) == 0 && held.st_ino == named.st_ino) {
      lock_ = std::move(file);
      return;
    }
  }
}

void Staging::claim() {
  if (fs::is_symlink(root_) || (fs::exists(root_) && !fs::is_empty(root_) && !fs::exists(root_ / kLock))) {
    fail("{} is in the way, and was not left by mbridge. Move it, or choose another destination.", root_.string());
  }
  lock();
  for (const std::string& name : list_folder(root_)) {
    if (name.starts_with(kLock) || root_ / name == job_) continue;
    log::info("starting afresh: the unfinished work in {} was for another source or other options", root_.string());
    fs::remove_all(root_ / name);
  }
  if (already_committed()) return;
  // The mark must not outlast the output that it speaks for.
  if (!fs::exists(output())) fs::remove_all(job_);
  create_folders(output());
  copy_access(destination_, output());
  create_folders(job_ / "finished");
}

std::vector<Span> Staging::finished_spans(const FileImages& images) const {
  std::vector<Span> spans;
  if (!fs::exists(job_ / "finished")) return spans;
  for (const std::string& name : list_folder(job_ / "finished")) {
    Span span;
    if (std::sscanf(name.c_str(), "%zu-%lu-%lu", &span.image, &span.begin, &span.end) != 3) continue;
    std::error_code missing;
    const bool present = span.image < images.size() &&
                         fs::file_size(output() / images[span.image]->name, missing) >= images[span.image]->size &&
                         !missing;
    if (present) {
      spans.push_back(span);
    } else if (claimed()) {
      fs::remove(job_ / "finished" / name);  // its file was deleted to make room
    }
  }
  return spans;
}

// The marks need no sync: one that a power cut loses only costs its span again.
void Staging::record(const std::vector<Span>& spans) const {
  for (const Span& span : spans) {
    const Path path = job_ / "finished" / fmt::format("{}-{}-{}", span.image, span.begin, span.end);
    if (!Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666)))
      fail_errno("cannot create {}", path.string());
  }
}

void Staging::sweep() {
  if (!fs::is_directory(fs::symlink_status(root_))) return;
  for (const std::string& name : list_folder(root_)) {
    if (name != kLock && name != kDiscarded) return;
  }
  lock();
  discard();
}

bool Staging::already_committed() const {
  return fs::exists(job_ / kCommitting) && !fs::exists(output()) && fs::exists(destination_);
}

void Staging::commit(bool overwrite) {
  for (const auto& entry : fs::recursive_directory_iterator(output())) {
    if (entry.is_directory()) sync_path(entry.path());
  }
  sync_path(output());
  create_folders(job_ / kCommitting);
  const Path replaced = job_ / "replaced";
  if (overwrite && fs::exists(destination_)) {
    fs::remove_all(replaced);
    move(destination_, replaced);
  }
  try {
    move(output(), destination_);  // fails rather than replace a folder that is not empty
  } catch (const SystemError&) {
    if (fs::exists(replaced)) move(replaced, destination_);
    throw;
  }
  sync_path(destination_.parent_path());
  // This can take minutes, and until it is done a rerun must still find that the job was committed.
  std::error_code ignored;
  fs::remove_all(replaced, ignored);
  discard();
}

void Staging::discard() noexcept {
  if (!claimed()) return;
  std::error_code ignored;
  // Renamed first, so that a kill during the removal cannot leave marks without their data.
  fs::rename(job_, root_ / kDiscarded, ignored);
  for (const char* name : {kDiscarded, "locked", kLock}) fs::remove_all(root_ / name, ignored);
  lock_ = Descriptor();
  fs::remove(root_, ignored);
}

}  // namespace mbridge
