#include "core/io/file_set.hpp"

#include "core/base/error.hpp"

namespace mbridge {
namespace {

constexpr size_t kMaxOpen = 32;

void require_same(const Path& path, const FileStamp& before, const FileStamp& now) {
  if (!before.same_content(now)) fail("{} changed while it was being read. Wait until it is finished.", path.string());
}

}  // namespace

uint32_t FileSet::add(const Path& path) {
  entries_.push_back({.path = path, .stamp = stamp_of(path)});
  return entries_.size() - 1;
}

std::shared_ptr<const InputFile> FileSet::open(uint32_t file) const {
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_[file];
  entry.read_since_check = true;
  if (entry.open) return entry.open;
  auto opened = std::make_shared<const InputFile>(entry.path);
  require_same(entry.path, entry.stamp, opened->stamp());
  if (open_order_.size() == kMaxOpen) {
    entries_[open_order_.front()].open.reset();
    open_order_.pop_front();
  }
  open_order_.push_back(file);
  return entry.open = std::move(opened);
}

void FileSet::require_unchanged() const {
  const std::lock_guard lock(mutex_);
  for (Entry& entry : entries_) {
    // A file that was deleted after we opened it still gave us the bytes that we wanted.
    if (std::exchange(entry.read_since_check, false) && std::filesystem::exists(entry.path)) {
      require_same(entry.path, entry.stamp, stamp_of(entry.path));
    }
  }
}

std::string FileSet::identity() const {
  std::string text;
  for (const Entry& entry : entries_) {
    const FileStamp& stamp = entry.stamp;
    text +=
        fmt::format("{} {} {} {}\n", entry.path.filename().string(), stamp.size, stamp.modified_ns, stamp.changed_ns);
  }
  return text;
}

}  // namespace mbridge
