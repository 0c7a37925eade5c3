#include "core/io/hub/workers.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>

namespace mbridge::hub {

void for_each_file(const RepoFiles& files, const std::function<void(const RepoFile&, const std::stop_token&)>& job) {
  constexpr size_t kConnections = 8;
  std::atomic<size_t> next = 0;
  std::stop_source stop;
  std::exception_ptr first_failure;
  const auto work = [&] {
    try {
      for (size_t i = next++; i < files.size() && !stop.stop_requested(); i = next++) job(files[i], stop.get_token());
    } catch (...) {
      if (stop.request_stop()) first_failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> threads(std::min(kConnections, files.size()));
    for (std::jthread& thread : threads) thread = std::jthread(work);
  }
  if (first_failure) std::rethrow_exception(first_failure);
}

}  // namespace mbridge::hub
