#pragma once

#include <cstring>
#include <memory>

#include "core/io/file_set.hpp"

// The ways in which data and metrics are read and written.
namespace mbridge::train {

template <class Value>
std::string_view bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class Value>
std::string_view bytes_of(const std::vector<Value>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)};
}

// Element `index` of an array that need not be aligned.
template <class Value>
Value load(const char* array, uint64_t index = 0) {
  Value value;
  std::memcpy(&value, array + index * sizeof value, sizeof value);
  return value;
}

// It holds no descriptor, so a blend may have thousands.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);

  std::string_view text() const { return {data_.get(), size_}; }

  // Takes the pages read so far off the process's account. They can still be read.
  void release() const;

 private:
  std::shared_ptr<char> data_;
  size_t size_;
};

// Elements of a file that is read at random for as long as a run lasts. Mapped, its pages and their tables would
// add up to the size of the data.
template <class Element>
class FileArray {
 public:
  // The files of a blend share a set, so that only a few are open.
  FileArray(const Path& path, std::shared_ptr<FileSet> files) : files_(std::move(files)), file_(files_->add(path)) {}

  uint64_t bytes() const { return files_->size(file_); }

  std::vector<Element> read(uint64_t first, uint64_t count) const {
    std::vector<Element> elements(count);
    files_->open(file_)->read(first * sizeof(Element), std::as_writable_bytes(std::span(elements)));
    return elements;
  }

 private:
  std::shared_ptr<FileSet> files_;
  uint32_t file_;
};

// Appends to a file, which it creates with its folders if need be.
class GrowingFile {
 public:
  explicit GrowingFile(Path path);

  void append(std::string_view bytes);
  const Path& path() const { return path_; }
  uint64_t size() const { return size_; }

 private:
  Path path_;
  Descriptor descriptor_;
  uint64_t size_;
};

// Has a hidden name of its own until it is whole, and is removed if it never is.
class PendingFile : public GrowingFile {
 public:
  explicit PendingFile(const Path& folder);
  ~PendingFile();

  void commit(const Path& destination);
};

}  // namespace mbridge::train
