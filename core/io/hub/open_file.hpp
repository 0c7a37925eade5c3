#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace mbridge::hub {

using ByteSink = std::function<void(std::string_view)>;

// A file that is read and written in sequence. Failures are SystemErrors that name it.
class OpenFile {
 public:
  OpenFile(std::filesystem::path path, int flags);
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile();

  void read_to_end(const ByteSink& sink);
  void write(std::string_view bytes);
  void resize(uint64_t size);
  void sync();

  // Takes flock's exclusive lock until closing, if it is free and the file still has its name.
  bool try_lock();

 private:
  std::filesystem::path path_;
  int descriptor_;
};

std::string read_text(const std::filesystem::path& path, uint64_t limit);

// Readers see the old text or the new, never a part.
void replace_text(const std::filesystem::path& path, std::string_view text);

}  // namespace mbridge::hub
