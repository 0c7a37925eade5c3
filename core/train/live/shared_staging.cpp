#include "core/train/live/shared_staging.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <random>

#include "core/base/text.hpp"

namespace mbridge::live {

SharedStaging::Mapped SharedStaging::map(const Descriptor& file, int protection) const {
  void* start = mmap(nullptr, size_, protection, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) return nullptr;
  return {static_cast<std::byte*>(start), [bytes = size_](std::byte* data) { munmap(data, bytes); }};
}

// A file without a name needs no room in /dev/shm, and no kill can leave it behind. A rank is on this machine if the
// link that it names leads to a file with its random label.
SharedStaging::SharedStaging(const Ranks& ranks, size_t bytes)
    : size_(bytes), self_(ranks.world.index), mapped_(ranks.world.size()) {
  std::random_device random;
  const std::string label = fmt::format("mbridge-{:08x}{:08x}{:08x}", random(), random(), random());
  const Descriptor file(memfd_create(label.c_str(), MFD_CLOEXEC));
  ranks.together(fmt::format("gathering {} bytes", bytes), [&] {
    if (file && ftruncate(file.get(), static_cast<off_t>(bytes)) == 0)
      mapped_[self_] = map(file, PROT_READ | PROT_WRITE);
    if (!mapped_[self_]) fail_errno("cannot take {} to gather weights in", format_bytes(bytes));
  });
  const std::vector<std::string> offers =
      ranks.gather(ranks.shares_memory ? fmt::format("/proc/{}/fd/{} {}", getpid(), file.get(), label) : "");
  std::string reach(offers.size(), '\0');
  for (int owner = 0; owner < ranks.world.size(); ++owner) {
    const std::vector<std::string> offer = split(offers[owner], ' ');
    std::error_code elsewhere;
    if (owner != self_ && ranks.shares_memory && offer.size() == 2 &&
        std::filesystem::read_symlink(offer[0], elsewhere).string().starts_with("/memfd:" + offer[1]))
      mapped_[owner] = map(Descriptor(open(offer[0].c_str(), O_RDONLY | O_CLOEXEC)), PROT_READ);
    reach[owner] = mapped_[owner] ? 1 : 0;
  }
  reach_ = ranks.gather(reach);
}

}  // namespace mbridge::live
