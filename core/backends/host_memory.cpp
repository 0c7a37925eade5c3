#include "core/backends/host_memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "core/base/error.hpp"
#include "core/base/text.hpp"

namespace mbridge {
namespace {

namespace fs = std::filesystem;

constexpr size_t huge_page = size_t{2} << 20;

// The number after `key` on a line of the file, or with no key its first word.
std::optional<int64_t> number_in(const fs::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    int64_t number = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number) return number;
  }
  return std::nullopt;
}

struct GroupFiles {
  const char *mount, *limit, *usage, *active_cache, *inactive_cache;
};
constexpr GroupFiles version_1{"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
                               "total_active_file ", "total_inactive_file "};
constexpr GroupFiles version_2{"sys/fs/cgroup", "memory.max", "memory.current", "active_file ", "inactive_file "};

// The limit of any group above ours holds too. In a container, only the topmost may be visible.
int64_t room_in_groups(const fs::path& root, const GroupFiles& files, fs::path group) {
  for (int64_t room = INT64_MAX;; group = group.parent_path()) {
    const fs::path folder = root / files.mount / group, statistics = folder / "memory.stat";
    if (const auto limit = number_in(folder / files.limit)) {
      const int64_t cache = number_in(statistics, files.active_cache).value_or(0) +
                            number_in(statistics, files.inactive_cache).value_or(0);
      room = std::min(room, *limit - std::max<int64_t>(0, number_in(folder / files.usage).value_or(0) - cache));
    }
    if (group.empty()) return room;
  }
}

// Lies just before a large buffer, since a Buffer's deleter is given only the address.
struct Mapped {
  void* start;
  size_t bytes;
};

void unmap(std::byte* data) {
  const Mapped mapped = reinterpret_cast<Mapped*>(data)[-1];
  munmap(mapped.start, mapped.bytes);
}

}  // namespace

size_t available_host_bytes(const fs::path& root) {
  const auto kibibytes = number_in(root / "proc/meminfo", "MemAvailable:");
  int64_t room = kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, kinds, path;
       std::getline(groups, id, ':') && std::getline(groups, kinds, ':') && std::getline(groups, path);) {
    if (!kinds.empty() && kinds.find("memory") == std::string::npos) continue;
    room = std::min(room, room_in_groups(root, kinds.empty() ? version_2 : version_1, fs::path(path).relative_path()));
  }
  return std::max<int64_t>(room, 0);
}

Buffer allocate_on_host(size_t bytes) {
  if (bytes < huge_page) {
    void* data = nullptr;
    if (posix_memalign(&data, 256, bytes) == 0) {
      return {static_cast<std::byte*>(data), [](std::byte* memory) { free(memory); }};
    }
  } else if (bytes < SIZE_MAX - huge_page) {
    void* start = mmap(nullptr, bytes + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start != MAP_FAILED) {
      auto* data = static_cast<std::byte*>(start) + (huge_page - reinterpret_cast<uintptr_t>(start) % huge_page);
      madvise(data, bytes, MADV_HUGEPAGE);  // only a wish
      reinterpret_cast<Mapped*>(data)[-1] = {start, bytes + huge_page};
      return {data, unmap};
    }
  }
  fail("out of memory: {} needed, {} free", format_bytes(bytes), format_bytes(available_host_bytes()));
}

}  // namespace mbridge
