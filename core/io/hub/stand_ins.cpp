#include "core/io/hub/stand_ins.hpp"

#include <fcntl.h>

#include <cstring>

#include "core/base/error.hpp"
#include "core/io/hub/workers.hpp"

namespace mbridge::hub {
namespace {

constexpr uint64_t kHeaderLimit = 100'000'000;  // the format's own

void write_stand_in(const Client& client, const std::string& commit, const RepoFile& file,
                    const std::filesystem::path& path) {
  uint64_t length = 0;
  if (file.size < sizeof length) fail("{} is not a safetensors file: it has only {} bytes", file.path, file.size);
  std::string prefix;
  client.read(commit, file, 0, sizeof length, [&](std::string_view bytes) { prefix += bytes; });
  std::memcpy(&length, prefix.data(), sizeof length);
  if (length > kHeaderLimit || length > file.size - sizeof length) {
    fail("{} is not a safetensors file: it has {} bytes, and claims a header of {}", file.path, file.size, length);
  }
  std::filesystem::create_directories(path.parent_path());
  OpenFile stand_in(path, O_WRONLY | O_CREAT | O_EXCL);
  stand_in.write(prefix);
  client.read(commit, file, sizeof length, sizeof length + length,
              [&](std::string_view bytes) { stand_in.write(bytes); });
  stand_in.resize(file.size);
}

}  // namespace

void write_stand_ins(const Client& client, const std::string& commit, const RepoFiles& files,
                     const std::filesystem::path& folder) {
  for_each_file(files, [&](const RepoFile& file, const std::stop_token&) {
    write_stand_in(client, commit, file, folder / file.path);
  });
}

}  // namespace mbridge::hub
