#include "core/base/memory.hpp"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace mbridge {

void keep_heaps_small() {
  mallopt(M_MMAP_THRESHOLD, 1 << 20);
  mallopt(M_TRIM_THRESHOLD, 2 << 20);
}

uint64_t room_for_buffers() {
  constexpr int64_t kMebibyte = 1 << 20;
  constexpr int64_t kPlanAndBuffers = 208 * kMebibyte;  // the rest is for the threads' scratch space
  malloc_trim(0);
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return std::clamp(kPlanAndBuffers - resident_pages * sysconf(_SC_PAGESIZE), 16 * kMebibyte, 64 * kMebibyte);
}

}  // namespace mbridge
