#include "core/backends/host_memory.hpp"

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>

#include "core/base/error.hpp"

namespace mbridge {
namespace {

// A made-up machine with 1000 KiB available.
class AvailableMemory : public testing::Test {
 protected:
  AvailableMemory() { write("proc/meminfo", "MemFree:  10 kB\nMemAvailable:    1000 kB\n"); }
  ~AvailableMemory() override { std::filesystem::remove_all(root); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }

  std::filesystem::path root = testing::TempDir() + "machine-" + std::to_string(getpid());
};

TEST_F(AvailableMemory, IsTheMachinesWithoutALimit) {
  write("proc/self/cgroup", "0::/job\n");
  write("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(available_host_bytes(root), 1024000);
}

TEST_F(AvailableMemory, HeedsAGroupAboveOursAndCountsItsCacheAsFree) {
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "900000\n");
  write("sys/fs/cgroup/job/memory.max", "5000\n");
  write("sys/fs/cgroup/job/memory.current", "4000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 3700\ninactive_file 200\nactive_file 100\n");
  EXPECT_EQ(available_host_bytes(root), 1300);
}

TEST_F(AvailableMemory, HeedsAContainerWithVersionOneGroups) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "6000\n");
  EXPECT_EQ(available_host_bytes(root), 0);
}

TEST(HostBuffer, TakesNoMemoryUntilItIsUsed) {
  constexpr size_t bytes = 64 << 20;
  const Buffer buffer = allocate_on_host(bytes);
  std::vector<unsigned char> resident(bytes / sysconf(_SC_PAGESIZE));
  ASSERT_EQ(mincore(buffer.get(), bytes, resident.data()), 0);
  EXPECT_THAT(resident, testing::Each(0));
  buffer.get()[bytes - 1] = std::byte{1};
}

TEST(HostBuffer, FailsInWords) {
  EXPECT_THAT([] { allocate_on_host(size_t{1} << 60); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("out of memory")));
}

}  // namespace
}  // namespace mbridge
