// Runs a block's threads as fibers on the calling thread. A warp runs as far as it can before the next one starts,
// and every other block takes warps and lanes in reverse, so a missing barrier reads stale data and fails a test.
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <deque>
#include <vector>

#include "core/backends/cuda/kernels/lanes.hpp"
#include "core/base/error.hpp"

namespace mbridge::cuda {
namespace {

constexpr size_t stack_bytes = 64 * 1024;

enum class Waiting { for_warp, for_block, finished };

struct Stack {
  const void* bottom = nullptr;
  size_t bytes = 0;
};

struct Copy {
  struct alignas(16) Piece {
    std::byte bytes[16];
  };
  Piece* to;
  const Piece* from;
  int batch;
};

struct Fiber {
  ucontext_t context;
  std::unique_ptr<std::byte[]> stack{new std::byte[stack_bytes]};
  Waiting waiting = Waiting::finished;
  int exchanges = 0, batches = 0;
  std::deque<Copy> copies;
};

struct Machine {
  std::vector<std::unique_ptr<Fiber>> fibers;
  ucontext_t scheduler;
  Stack scheduler_stack;
  Grid grid;
  Index3 block;
  int thread = 0;
  std::function<void()> body;
  // Two sets, as a lane may offer again while others have yet to read.
  std::array<std::array<uint64_t, warp_size>, 2> offers;

  Fiber& current() { return *fibers[thread]; }
};

thread_local Machine machine;

// AddressSanitizer must be told of each change of stack.
void switch_to(ucontext_t& from, ucontext_t& to, [[maybe_unused]] Stack stack) {
#ifdef __SANITIZE_ADDRESS__
  void* saved = nullptr;
  __sanitizer_start_switch_fiber(&saved, stack.bottom, stack.bytes);
  swapcontext(&from, &to);
  __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
#else
  swapcontext(&from, &to);
#endif
}

void pause_until(Waiting reason) {
  machine.current().waiting = reason;
  switch_to(machine.current().context, machine.scheduler, machine.scheduler_stack);
}

void fiber_main() {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, &machine.scheduler_stack.bottom, &machine.scheduler_stack.bytes);
#endif
  for (;;) {
    machine.body();
    pause_until(Waiting::finished);
  }
}

void add_fiber() {
  Fiber& fiber = *machine.fibers.emplace_back(std::make_unique<Fiber>());
  getcontext(&fiber.context);
  fiber.context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = stack_bytes};
  makecontext(&fiber.context, fiber_main, 0);
  fiber.context.uc_stack = {};  // or the sanitizer forgets the stack's red zones at each switch
}

// Runs a warp to its next block barrier. Returns false if it finished instead.
bool run_warp(int warp, bool reversed) {
  for (;;) {
    std::array<int, 3> lanes{};
    for (int i = 0; i < warp_size; ++i) {
      machine.thread = warp * warp_size + (reversed ? warp_size - 1 - i : i);
      Fiber& fiber = machine.current();
      if (fiber.waiting != Waiting::finished) {
        switch_to(machine.scheduler, fiber.context, {fiber.stack.get(), stack_bytes});
      }
      ++lanes[static_cast<int>(fiber.waiting)];
    }
    const auto [for_warp, for_block, finished] = lanes;
    if (for_warp == warp_size) continue;
    if (for_block == warp_size || finished == warp_size) return finished == 0;
    machine.fibers.clear();
    fail("a kernel's lanes parted: {} wait for the warp, {} for the block, {} finished", for_warp, for_block, finished);
  }
}

void run_block(bool reversed) {
  for (int thread = 0; thread < machine.grid.threads; ++thread) {
    Fiber& fiber = *machine.fibers[thread];
    fiber.waiting = Waiting::for_block;
    fiber.exchanges = fiber.batches = 0;
    fiber.copies.clear();
  }
  const int warps = machine.grid.threads / warp_size;
  for (bool running = true; running;) {
    running = false;
    for (int i = 0; i < warps; ++i) running |= run_warp(reversed ? warps - 1 - i : i, reversed);
  }
}

}  // namespace

void emulate(const Grid& grid, int max_threads, size_t shared_bytes, const std::function<void(void*)>& body) {
  constexpr size_t shared_bytes_on_ampere = 163 * 1024;
  if (grid.threads % warp_size != 0 || grid.threads > max_threads || shared_bytes > shared_bytes_on_ampere ||
      std::max(grid.blocks.y, grid.blocks.z) > 65535) {
    fail("a GPU would refuse {} x {} x {} blocks of {} threads and {} shared bytes", grid.blocks.x, grid.blocks.y,
         grid.blocks.z, grid.threads, shared_bytes);
  }
  while (std::ssize(machine.fibers) < grid.threads) add_fiber();
  std::vector<uint8_t> shared(shared_bytes);
  machine.grid = grid;
  machine.body = [&] { body(shared.data()); };
  const Index3& blocks = grid.blocks;
  for (int64_t i = 0; i < blocks.x * blocks.y * blocks.z; ++i) {
    machine.block = {i % blocks.x, i / blocks.x % blocks.y, i / blocks.x / blocks.y};
    std::fill(shared.begin(), shared.end(), 0xff);  // NaN in every float format
    run_block(i % 2 == 1);
  }
}

int thread_index() { return machine.thread; }
int block_threads() { return machine.grid.threads; }
Index3 block_index() { return machine.block; }
Index3 grid_blocks() { return machine.grid.blocks; }
void sync_block() { pause_until(Waiting::for_block); }

const std::array<uint64_t, warp_size>& exchange(uint64_t offer) {
  auto& offers = machine.offers[machine.current().exchanges++ % 2];
  offers[machine.thread % warp_size] = offer;
  pause_until(Waiting::for_warp);
  return offers;
}

void start_copy(void* shared, const void* global, bool present) {
  static constexpr Copy::Piece zeros{};
  Fiber& fiber = machine.current();
  fiber.copies.push_back(
      {static_cast<Copy::Piece*>(shared), present ? static_cast<const Copy::Piece*>(global) : &zeros, fiber.batches});
}

void end_copy_batch() { ++machine.current().batches; }

void finish_copies_but(int pending) {
  Fiber& fiber = machine.current();
  for (; !fiber.copies.empty() && fiber.copies.front().batch < fiber.batches - pending; fiber.copies.pop_front()) {
    *fiber.copies.front().to = *fiber.copies.front().from;
  }
}

}  // namespace mbridge::cuda
