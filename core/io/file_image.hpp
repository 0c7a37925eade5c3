#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/io/file.hpp"

namespace mbridge {

// The bytes of an output file, laid out in advance and computed a window at a time.
// They depend on nothing but the plan, so any thread, rank or later run can write any part.
class FileImage {
 public:
  // `fill` may scribble this far on either side of its window, and so need not split a tensor's row.
  static constexpr uint64_t kSlack = 128 << 10;

  virtual ~FileImage() = default;

  // Between two cuts, windows are started in order, and one may wait for those before it.
  virtual void fill(uint64_t offset, std::span<std::byte> window) = 0;

  std::string name;  // relative to the output folder
  uint64_t size = 0;
  std::vector<uint64_t> cuts;  // rising multiples of kPage, at which the work may be divided

 protected:
  // Copies the part of `content`, which belongs at `position` in the file, that falls in the window.
  static void place(std::string_view content, uint64_t position, uint64_t offset, std::span<std::byte> window);
};

using FileImages = std::vector<std::unique_ptr<FileImage>>;

// Part of an image, from its start or a cut, to a cut or its end.
struct Span {
  size_t image = 0;
  uint64_t begin = 0;
  uint64_t end = 0;

  uint64_t size() const { return end - begin; }
  auto operator<=>(const Span&) const = default;
};

uint64_t total_size(const std::vector<Span>& spans);

// The shortest spans of the images that no finished span covers.
std::vector<Span> spans_to_write(const FileImages& images, std::vector<Span> finished);

// One rank's consecutive share of the spans, as near to equal in bytes as the cuts allow.
std::vector<Span> share_of(const std::vector<Span>& spans, int rank, int ranks);

// Joins neighbours into batches of about `bytes`, each of which touches few files.
std::vector<std::vector<Span>> batches_of(const std::vector<Span>& spans, uint64_t bytes);

}  // namespace mbridge
