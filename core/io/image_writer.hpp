#pragma once

#include <atomic>
#include <vector>

#include "core/io/file_image.hpp"
#include "core/io/progress.hpp"

namespace mbridge {

// Gives every file its final size, and keeps what is in it. One process does this before any writes.
void create_files(const Path& folder, const FileImages& images);

// Writes images at the disk's speed in fixed memory. Each thread fills an aligned window and writes it straight to
// the device, so several requests are in flight while others are being filled.
class ImageWriter {
 public:
  ImageWriter(Path folder, const FileImages& images, int threads, uint64_t buffer_bytes);

  // Returns once the spans are on the disk.
  void write(const std::vector<Span>& spans, Progress& progress);

  // False once the file system has refused direct I/O.
  bool direct() const { return direct_; }

 private:
  Descriptor open_for(const Span& span);
  void write_window(const Descriptor& file, const Span& window, std::byte* buffer);

  Path folder_;
  const FileImages& images_;
  uint64_t window_bytes_;
  std::vector<AlignedBuffer> buffers_;
  std::atomic<bool> direct_ = true;
};

}  // namespace mbridge
