#include "core/train/data/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <random>

#include "core/base/error.hpp"

namespace mbridge::train {

MappedFile::MappedFile(const Path& path) : size_(InputFile(path).size()) {
  if (size_ == 0) return;
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  void* const data = mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.get(), 0);
  if (data == MAP_FAILED) fail_errno("cannot map {}", path.string());
  data_.reset(static_cast<char*>(data), [size = size_](char* mapped) { munmap(mapped, size); });
}

void MappedFile::release() const { madvise(data_.get(), size_, MADV_DONTNEED); }

GrowingFile::GrowingFile(Path path) : path_(std::move(path)) {
  std::error_code reported_by_open;
  std::filesystem::create_directories(path_.parent_path(), reported_by_open);
  descriptor_ = Descriptor(open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!descriptor_) fail_errno("cannot create {}", path_.string());
  size_ = stamp_of(path_).size;
}

void GrowingFile::append(std::string_view bytes) {
  write_at(descriptor_, path_, size_, std::as_bytes(std::span(bytes)));
  size_ += bytes.size();
}

PendingFile::PendingFile(const Path& folder)
    : GrowingFile(folder / fmt::format(".{:08x}{:08x}.partial", std::random_device()(), std::random_device()())) {}

PendingFile::~PendingFile() {
  std::error_code ignored;
  std::filesystem::remove(path(), ignored);
}

void PendingFile::commit(const Path& destination) {
  sync_path(path());
  std::filesystem::rename(path(), destination);
}

}  // namespace mbridge::train
