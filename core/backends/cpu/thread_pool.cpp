#include "core/backends/cpu/thread_pool.hpp"

#include <sched.h>

#include <algorithm>
#include <chrono>

#include "core/base/error.hpp"

namespace mbridge::cpu {
namespace {

#if defined(__x86_64__)
constexpr uint64_t flush_bits = 0x8040;  // for results and for inputs
uint64_t float_control() { return __builtin_ia32_stmxcsr(); }
void set_float_control(uint64_t bits) { __builtin_ia32_ldmxcsr(bits); }
void relax() { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t flush_bits = 1 << 24;
uint64_t float_control() {
  uint64_t bits;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_float_control(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
void relax() { asm volatile("yield"); }
#else
constexpr uint64_t flush_bits = 0;
uint64_t float_control() { return 0; }
void set_float_control(uint64_t /*bits*/) {}
void relax() {}
#endif

// Waking a thread takes longer than most gaps between ops. Yielding lets others use a core that we share.
template <class Done>
bool spin_until(Done done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
  do {
    for (int i = 0; i < 512; ++i) {
      if (done()) return true;
      relax();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

int usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

SubnormalMode::SubnormalMode(bool flush) : before_(float_control()) {
  set_float_control(flush ? before_ | flush_bits : before_ & ~flush_bits);
}

SubnormalMode::~SubnormalMode() { set_float_control(before_); }

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++generation_;
  generation_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Job& job) {
  const SubnormalMode mode(true);
  if (job.count <= 1 || workers_.empty()) {
    for (int64_t index = 0; index < job.count; ++index) job.call(job.task, index, 0);
    return;
  }
  job_ = job;
  unfinished_ = job.count;
  unclaimed_ = job.count;
  ++generation_;
  generation_.notify_all();
  take_tasks(0);
  if (spin_until([&] { return unfinished_ == 0; })) return;
  for (int64_t left = 0; (left = unfinished_) != 0;) unfinished_.wait(left);
}

// job_ is read only after a claim, which keeps the job from ending.
void ThreadPool::take_tasks(int thread) {
  for (int64_t left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    job_.call(job_.task, job_.count - left, thread);
    if (--unfinished_ == 0) unfinished_.notify_one();
    left = unclaimed_;
  }
}

void ThreadPool::serve(int thread) {
  const SubnormalMode mode(true);
  for (int seen = generation_; !stopping_; seen = generation_) {
    take_tasks(thread);
    if (!spin_until([&] { return generation_ != seen; })) generation_.wait(seen);
  }
}

}  // namespace mbridge::cpu
