#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace mbridge::cpu {

// The cores in this process's affinity mask.
int usable_cores();

// While this lives, the thread takes subnormal numbers as zero, or if not `flush` as they are. Many processors are a
// hundred times slower on them.
class SubnormalMode {
 public:
  explicit SubnormalMode(bool flush);
  SubnormalMode(const SubnormalMode&) = delete;
  ~SubnormalMode();

 private:
  uint64_t before_;
};

// Threads that stay, since an op may take only microseconds. The caller is thread 0, and never waits for a thread
// that has not begun a task, so a busy machine slows a job down but does not stall it.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls task(index, thread) for each index below `count`, starting them in order. A task must not throw.
  template <class Task>
  void run(int64_t count, const Task& task) {
    run({count, &task,
         [](const void* erased, int64_t index, int thread) { (*static_cast<const Task*>(erased))(index, thread); }});
  }

 private:
  struct Job {
    int64_t count;
    const void* task;
    void (*call)(const void* task, int64_t index, int thread);
  };

  void run(const Job& job);
  void take_tasks(int thread);
  void serve(int thread);
  void stop();

  Job job_{};
  alignas(64) std::atomic<int64_t> unclaimed_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  alignas(64) std::atomic<int> generation_ = 0;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace mbridge::cpu
