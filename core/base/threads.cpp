#include "core/base/threads.hpp"

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace mbridge {

void parallel_for(size_t count, int workers, const std::function<void(size_t, int)>& task) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto work = [&](int worker) {
    try {
      for (size_t index = 0; !failed && (index = next++) < count;) task(index, worker);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> threads;
    for (int worker = 1; worker < workers && static_cast<size_t>(worker) < count; ++worker) {
      threads.emplace_back(work, worker);
    }
    work(0);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace mbridge
