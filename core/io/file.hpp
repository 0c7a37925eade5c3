#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace mbridge {

using Path = std::filesystem::path;

// Direct I/O needs addresses, offsets and sizes that are multiples of this.
constexpr uint64_t kPage = 4096;
constexpr uint64_t round_down(uint64_t value, uint64_t unit) { return value / unit * unit; }
constexpr uint64_t round_up(uint64_t value, uint64_t unit) { return round_down(value + unit - 1, unit); }

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

// Page-aligned memory, which counts against the process only once it is touched.
class AlignedBuffer {
 public:
  explicit AlignedBuffer(size_t size);
  AlignedBuffer(AlignedBuffer&& other) noexcept : data_(std::exchange(other.data_, nullptr)) {}
  ~AlignedBuffer();

  std::byte* data() const { return data_; }

 private:
  std::byte* data_;
};

// Something that can be read at any offset, by several threads at once.
class Bytes {
 public:
  virtual ~Bytes() = default;

  virtual const std::string& name() const = 0;  // for messages
  virtual uint64_t size() const = 0;

  // Fails if the range passes the end.
  void read(uint64_t offset, std::span<std::byte> out) const;
  std::string read_string(uint64_t offset, uint64_t count) const;
  void require_range(uint64_t offset, uint64_t count) const;

 private:
  virtual void read_within(uint64_t offset, std::span<std::byte> out) const = 0;
};

class MemoryBytes final : public Bytes {
 public:
  MemoryBytes(std::string_view content, std::string name) : content_(content), name_(std::move(name)) {}
  const std::string& name() const override { return name_; }
  uint64_t size() const override { return content_.size(); }

 private:
  void read_within(uint64_t offset, std::span<std::byte> out) const override;

  std::string_view content_;
  std::string name_;
};

class ByteSlice final : public Bytes {
 public:
  ByteSlice(const Bytes& whole, uint64_t offset, uint64_t size);
  const std::string& name() const override { return whole_.name(); }
  uint64_t size() const override { return size_; }

 private:
  void read_within(uint64_t offset, std::span<std::byte> out) const override { whole_.read(offset_ + offset, out); }

  const Bytes& whole_;
  uint64_t offset_;
  uint64_t size_;
};

// What tells one version of a file from the next.
struct FileStamp {
  uint64_t size = 0;
  int64_t modified_ns = 0;
  int64_t changed_ns = 0;  // also moves when only the owner or the mode does

  bool same_content(const FileStamp& other) const { return size == other.size && modified_ns == other.modified_ns; }
};
FileStamp stamp_of(const Path& path);

class InputFile final : public Bytes {
 public:
  // Refuses anything but a regular file, and a Git LFS pointer in place of one.
  explicit InputFile(const Path& path);

  const std::string& name() const override { return name_; }
  uint64_t size() const override { return stamp_.size; }
  const FileStamp& stamp() const { return stamp_; }

 private:
  void read_within(uint64_t offset, std::span<std::byte> out) const override;

  std::string name_;
  Descriptor descriptor_;
  FileStamp stamp_;
};

constexpr uint64_t kMaxTextFile = 256 << 20;

// A whole small file, without any UTF-8 byte-order mark.
std::string read_text(const Path& path, uint64_t limit = kMaxTextFile);

void write_at(const Descriptor& file, const Path& path, uint64_t offset, std::span<const std::byte> content);

// These create any missing folders, and return once the content is on the disk.
void write_file(const Path& path, std::string_view content);
void copy_content(const Path& from, const Path& to);

void sync_path(const Path& path);

// The names in a folder, sorted.
std::vector<std::string> list_folder(const Path& folder);

// `folder / name`, for a name that came from the file `origin` and so must not lead out of the folder.
Path path_inside(const Path& folder, const std::string& name, const std::string& origin);

// Whether `path` is `folder` or lies under it, once links are followed.
bool lies_under(const Path& path, const Path& folder);

}  // namespace mbridge
