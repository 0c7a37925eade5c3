#include "core/io/file_image.hpp"

#include <algorithm>
#include <cstring>

namespace mbridge {

void FileImage::place(std::string_view content, uint64_t position, uint64_t offset, std::span<std::byte> window) {
  const uint64_t begin = std::max(position, offset);
  const uint64_t end = std::min(position + content.size(), offset + window.size());
  if (begin < end) std::memcpy(window.data() + (begin - offset), content.data() + (begin - position), end - begin);
}

uint64_t total_size(const std::vector<Span>& spans) {
  uint64_t total = 0;
  for (const Span& span : spans) total += span.size();
  return total;
}

std::vector<Span> spans_to_write(const FileImages& images, std::vector<Span> finished) {
  std::sort(finished.begin(), finished.end());
  auto next = finished.begin();
  std::vector<Span> spans;
  for (size_t image = 0; image < images.size(); ++image) {
    std::vector<uint64_t> ends = images[image]->cuts;
    ends.push_back(images[image]->size);
    uint64_t begin = 0;
    uint64_t finished_until = 0;
    for (const uint64_t end : ends) {
      for (; next != finished.end() && std::pair(next->image, next->begin) <= std::pair(image, begin); ++next) {
        if (next->image == image) finished_until = std::max(finished_until, next->end);
      }
      if (end > std::max(begin, finished_until)) spans.push_back({image, begin, end});
      begin = end;
    }
  }
  return spans;
}

std::vector<Span> share_of(const std::vector<Span>& spans, int rank, int ranks) {
  const uint64_t bytes_each = total_size(spans) / ranks + 1;
  std::vector<Span> share;
  uint64_t before = 0;
  for (const Span& span : spans) {
    if ((before + span.size() / 2) / bytes_each == static_cast<uint64_t>(rank)) share.push_back(span);
    before += span.size();
  }
  return share;
}

std::vector<std::vector<Span>> batches_of(const std::vector<Span>& spans, uint64_t bytes) {
  constexpr size_t kMaxFiles = 32;
  std::vector<std::vector<Span>> batches;
  uint64_t filled = 0;
  for (const Span& span : spans) {
    if (batches.empty() || filled >= bytes || batches.back().size() == kMaxFiles) {
      batches.emplace_back();
      filled = 0;
    }
    std::vector<Span>& batch = batches.back();
    if (!batch.empty() && batch.back().image == span.image && batch.back().end == span.begin) {
      batch.back().end = span.end;
    } else {
      batch.push_back(span);
    }
    filled += span.size();
  }
  return batches;
}

}  // namespace mbridge
