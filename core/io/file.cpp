#include "core/io/file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "core/base/error.hpp"
#include "core/base/text.hpp"

namespace mbridge {
namespace {

constexpr size_t kHugePage = 2 << 20;

FileStamp to_stamp(const struct stat& status) {
  const auto nanoseconds = [](const timespec& time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; };
  return {static_cast<uint64_t>(status.st_size), nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
}

void write_new_file(const Path& path, const Bytes& content) {
  std::filesystem::create_directories(path.parent_path());
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file) fail_errno("cannot create {}", path.string());
  std::vector<std::byte> buffer(std::min<uint64_t>(content.size(), 1 << 20));
  for (uint64_t done = 0; done < content.size(); done += buffer.size()) {
    buffer.resize(std::min<uint64_t>(buffer.size(), content.size() - done));
    content.read(done, buffer);
    write_at(file, path, done, buffer);
  }
  if (fdatasync(file.get()) != 0) fail_errno("cannot write {}", path.string());
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

AlignedBuffer::AlignedBuffer(size_t size) {
  const size_t alignment = size >= kHugePage ? kHugePage : kPage;
  data_ = static_cast<std::byte*>(std::aligned_alloc(alignment, round_up(size, alignment)));
  if (data_ == nullptr) throw std::bad_alloc();
  // Huge pages let a direct write reach the device as a few large requests.
  if (size >= kHugePage) madvise(data_, round_down(size, kHugePage), MADV_HUGEPAGE);
}

AlignedBuffer::~AlignedBuffer() { std::free(data_); }

void Bytes::require_range(uint64_t offset, uint64_t count) const {
  if (offset > size() || count > size() - offset) {
    fail("{} is truncated or damaged: {} bytes are needed from offset {}, but only {} exist. Copy it again.", name(),
         count, offset, size());
  }
}

void Bytes::read(uint64_t offset, std::span<std::byte> out) const {
  require_range(offset, out.size());
  if (!out.empty()) read_within(offset, out);
}

std::string Bytes::read_string(uint64_t offset, uint64_t count) const {
  require_range(offset, count);
  std::string text(count, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void MemoryBytes::read_within(uint64_t offset, std::span<std::byte> out) const {
  std::memcpy(out.data(), content_.data() + offset, out.size());
}

ByteSlice::ByteSlice(const Bytes& whole, uint64_t offset, uint64_t size) : whole_(whole), offset_(offset), size_(size) {
  whole.require_range(offset, size);
}

FileStamp stamp_of(const Path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) fail_errno("cannot read {}", path.string());
  return to_stamp(status);
}

// O_NONBLOCK keeps a named pipe from hanging the open; it does nothing to a regular file.
InputFile::InputFile(const Path& path)
    : name_(path.string()), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status {};
  if (!descriptor_ || fstat(descriptor_.get(), &status) != 0) fail_errno("cannot read {}", name_);
  if (!S_ISREG(status.st_mode)) fail("{} is not a regular file", name_);
  stamp_ = to_stamp(status);
  if (size() < 1024 && read_string(0, size()).starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.", name_);
  }
}

void InputFile::read_within(uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_.get(), out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0) fail_errno("cannot read {}", name_);
    if (count == 0) fail("{} was truncated while it was being read", name_);
    out = out.subspan(count);
    offset += count;
  }
}

std::string read_text(const Path& path, uint64_t limit) {
  const InputFile file(path);
  if (file.size() > limit)
    fail("{} is {}, past the limit of {}", file.name(), format_bytes(file.size()), format_bytes(limit));
  std::string text = file.read_string(0, file.size());
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

void write_at(const Descriptor& file, const Path& path, uint64_t offset, std::span<const std::byte> content) {
  while (!content.empty()) {
    const ssize_t count = pwrite(file.get(), content.data(), content.size(), static_cast<off_t>(offset));
    if (count < 0) fail_errno("cannot write {}", path.string());
    content = content.subspan(count);
    offset += count;
  }
}

void write_file(const Path& path, std::string_view content) {
  write_new_file(path, MemoryBytes(content, path.string()));
}

void copy_content(const Path& from, const Path& to) { write_new_file(to, InputFile(from)); }

void sync_path(const Path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  if (!file || (fsync(file.get()) != 0 && errno != EINVAL)) fail_errno("cannot sync {}", path.string());
}

std::vector<std::string> list_folder(const Path& folder) {
  std::error_code error;
  std::filesystem::directory_iterator entries(folder, error);
  if (error) throw SystemError(error.value(), "cannot list " + folder.string());
  std::vector<std::string> names;
  for (const auto& entry : entries) names.push_back(entry.path().filename().string());
  std::sort(names.begin(), names.end());
  return names;
}

Path path_inside(const Path& folder, const std::string& name, const std::string& origin) {
  const Path relative(name);
  const bool climbs = std::find(relative.begin(), relative.end(), "..") != relative.end();
  if (name.empty() || relative.is_absolute() || climbs || name.find('\0') != std::string::npos) {
    fail("{} names the file \"{}\", which is outside its folder", origin, printable(name));
  }
  return folder / relative;
}

bool lies_under(const Path& path, const Path& folder) {
  const auto resolved = [](const Path& each) {
    return std::filesystem::weakly_canonical(std::filesystem::absolute(each));
  };
  const Path relative = resolved(path).lexically_relative(resolved(folder));
  return !relative.empty() && *relative.begin() != "..";
}

}  // namespace mbridge
