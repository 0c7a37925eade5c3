#include "core/io/image_writer.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "core/base/interrupt.hpp"
#include "core/base/threads.hpp"

namespace mbridge {
namespace {

constexpr uint64_t kLargestBuffer = 8 << 20;
constexpr uint64_t kSmallestWindow = 512 << 10;

}  // namespace

ImageWriter::ImageWriter(Path folder, const FileImages& images, int threads, uint64_t buffer_bytes)
    : folder_(std::move(folder)), images_(images) {
  constexpr uint64_t kSmallestBuffer = kSmallestWindow + 2 * FileImage::kSlack;
  const uint64_t each = round_down(std::clamp(buffer_bytes / threads, kSmallestBuffer, kLargestBuffer), kPage);
  window_bytes_ = each - 2 * FileImage::kSlack;
  for (int thread = 0; thread < threads; ++thread) buffers_.emplace_back(each);
}

void create_files(const Path& folder, const FileImages& images) {
  for (const auto& image : images) {
    const Path path = folder / image->name;
    std::filesystem::create_directories(path.parent_path());
    const Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
    if (!file || ftruncate(file.get(), static_cast<off_t>(image->size)) != 0)
      fail_errno("cannot create {}", path.string());
  }
}

Descriptor ImageWriter::open_for(const Span& span) {
  const Path path = folder_ / images_[span.image]->name;
  Descriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
  if (!file) fail_errno("cannot write {}", path.string());
  if (direct_ && fcntl(file.get(), F_SETFL, O_DIRECT) != 0) direct_ = false;
  // Writes into allocated blocks run side by side. Where blocks cannot be reserved, the writes allocate them.
  if (fallocate(file.get(), 0, static_cast<off_t>(span.begin), static_cast<off_t>(span.size())) != 0 &&
      (errno == ENOSPC || errno == EDQUOT)) {
    fail_errno("cannot write {}", path.string());
  }
  return file;
}

void ImageWriter::write_window(const Descriptor& file, const Span& window, std::byte* buffer) {
  FileImage& image = *images_[window.image];
  const Path path = folder_ / image.name;
  image.fill(window.begin, {buffer, window.size()});

  const uint64_t whole_pages = round_up(window.size(), kPage);
  std::memset(buffer + window.size(), 0, whole_pages - window.size());
  try {
    write_at(file, path, window.begin, {buffer, whole_pages});
  } catch (const SystemError& error) {
    // Some file systems accept the flag, and then refuse the write.
    if (error.code != EINVAL || fcntl(file.get(), F_SETFL, 0) != 0) throw;
    direct_ = false;
    write_at(file, path, window.begin, {buffer, whole_pages});
  }
  // Start the disk now rather than at the sync.
  if (!direct_)
    sync_file_range(file.get(), static_cast<off_t>(window.begin), static_cast<off_t>(whole_pages),
                    SYNC_FILE_RANGE_WRITE);
}

void ImageWriter::write(const std::vector<Span>& spans, Progress& progress) {
  const uint64_t step =
      std::clamp(round_up(total_size(spans) / buffers_.size(), kPage), kSmallestWindow, window_bytes_);
  std::vector<Descriptor> files;
  std::vector<std::pair<size_t, Span>> windows;
  for (const Span& span : spans) {
    for (uint64_t begin = span.begin; begin < span.end; begin += step) {
      windows.emplace_back(files.size(), Span{span.image, begin, std::min(begin + step, span.end)});
    }
    files.push_back(open_for(span));
  }
  parallel_for(windows.size(), static_cast<int>(buffers_.size()), [&](size_t index, int worker) {
    const auto& [file, window] = windows[index];
    write_window(files[file], window, buffers_[worker].data() + FileImage::kSlack);
    progress.advance(window.size());
    // Not before the window: a later one may be waiting for it.
    throw_if_interrupted();
  });
  for (size_t i = 0; i < spans.size(); ++i) {
    const FileImage& image = *images_[spans[i].image];
    const bool padded = spans[i].end % kPage != 0;
    if ((padded && ftruncate(files[i].get(), static_cast<off_t>(image.size)) != 0) || fdatasync(files[i].get()) != 0) {
      fail_errno("cannot write {}", (folder_ / image.name).string());
    }
  }
}

}  // namespace mbridge
