#include "core/io/hub/open_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>

#include "core/base/error.hpp"
#include "core/base/text.hpp"

namespace mbridge::hub {

OpenFile::OpenFile(std::filesystem::path path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_errno("cannot open {}", path_.string());
}

OpenFile::~OpenFile() { close(descriptor_); }

void OpenFile::read_to_end(const ByteSink& sink) {
  std::string buffer(256 << 10, '\0');
  while (const ssize_t count = read(descriptor_, buffer.data(), buffer.size())) {
    if (count < 0) fail_errno("cannot read {}", path_.string());
    sink({buffer.data(), static_cast<size_t>(count)});
  }
}

void OpenFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0) fail_errno("cannot write {}", path_.string());
    bytes.remove_prefix(count);
  }
}

void OpenFile::resize(uint64_t size) {
  if (ftruncate(descriptor_, static_cast<off_t>(size)) != 0) fail_errno("cannot resize {}", path_.string());
}

void OpenFile::sync() {
  if (fdatasync(descriptor_) != 0) fail_errno("cannot write {}", path_.string());
}

bool OpenFile::try_lock() {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) fail_errno("cannot lock {}", path_.string());
    return false;
  }
  fchmod(descriptor_, 0664);  // so that the group of a shared cache can lock it too; only its owner succeeds
  // Some versions of Python's filelock delete the file as they release it.
  struct stat status {};
  return fstat(descriptor_, &status) == 0 && status.st_nlink > 0;
}

std::string read_text(const std::filesystem::path& path, uint64_t limit) {
  std::string text;
  OpenFile(path, O_RDONLY).read_to_end([&](std::string_view bytes) {
    if (text.size() + bytes.size() > limit) fail("{} is over the limit of {}", path.string(), format_bytes(limit));
    text += bytes;
  });
  return text;
}

void replace_text(const std::filesystem::path& path, std::string_view text) {
  std::filesystem::create_directories(path.parent_path());
  const std::string temporary = fmt::format("{}.{:08x}.tmp", path.string(), std::random_device()());
  OpenFile file(temporary, O_WRONLY | O_CREAT | O_EXCL);
  try {
    file.write(text);
    file.sync();
    std::filesystem::rename(temporary, path);
  } catch (...) {
    unlink(temporary.c_str());
    throw;
  }
}

}  // namespace mbridge::hub
