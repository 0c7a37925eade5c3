// Properties of the memory plan and of the pipeline's timetable.
#include <gtest/gtest.h>

#include <map>
#include <random>

#include "core/graph/memory_plan.hpp"
#include "core/parallel/timetable.hpp"

namespace mbridge {
namespace {

using graph::MemoryPlan;
using parallel::Timetable;
using Kind = Timetable::Action::Kind;

TEST(MemoryPlan, ArraysThatLiveAtOnceNeverOverlapAndLittleIsWasted) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    MemoryPlan plan;
    std::vector<size_t> live(200);
    for (size_t i = 0; i < live.size(); ++i) {
      plan.blocks.push_back(
          {256 * (random() % 50), std::min<size_t>(i + 1 + random() % (i % 7 == 0 ? 150 : 5), live.size())});
    }
    if (trial % 2 == 1) plan.pause = 100;
    plan.place_held();
    const size_t scratch = plan.scratch_bytes();
    for (size_t i = 0; i < live.size(); ++i) {
      const MemoryPlan::Block& a = plan.blocks[i];
      ASSERT_LE(a.offset + a.bytes, a.is_held ? plan.held_bytes : scratch);
      ASSERT_EQ(a.is_held, trial % 2 == 1 && i < 100 && a.released_at > 100);
      for (size_t j = i; j < a.released_at; ++j) {
        const MemoryPlan::Block& b = plan.blocks[j];
        live[j] += a.is_held ? 0 : a.bytes;
        if (j == i || a.is_held != b.is_held || a.bytes == 0 || b.bytes == 0) continue;
        ASSERT_TRUE(a.offset + a.bytes <= b.offset || b.offset + b.bytes <= a.offset) << i << " and " << j;
      }
    }
    EXPECT_LE(scratch, *std::max_element(live.begin(), live.end()) * 3 / 2);
  }
}

// Stages that do nothing else while they send or receive: the strictest that a transport can be. A buffer holds the
// micro-batch and how many passes it has had.
class StrictPipeline {
 public:
  StrictPipeline(int stages, int rounds, int micro_batches, bool trains) : chunks_(stages * rounds), trains_(trains) {
    for (int stage = 0; stage < stages; ++stage)
      stages_.push_back({Timetable(stages, rounds, micro_batches, trains, stage)});
  }

  // Returns how many micro-batches had all their passes.
  int run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (int s = 0; s < std::ssize(stages_); ++s) moved |= advance(s);
    }
    for (Stage& stage : stages_) EXPECT_EQ(stage.current(), nullptr) << "a deadlock";
    return finished_;
  }

 private:
  using Content = std::pair<int, int>;
  struct Stage {
    Timetable table;
    size_t next = 0;
    std::map<int, Content> buffers, slots;

    const Timetable::Action* current() const { return next < table.actions.size() ? &table.actions[next] : nullptr; }
  };

  bool advance(int s) {
    Stage& stage = stages_[s];
    const Timetable::Action* a = stage.current();
    if (a == nullptr || a->kind == Kind::receive) return false;
    if (a->kind == Kind::send) {
      Stage& peer = stages_[a->peer];
      const Timetable::Action* b = peer.current();
      if (b == nullptr || b->kind != Kind::receive || b->peer != s) return false;
      peer.buffers[b->input] = stage.buffers.at(a->output);
      ++peer.next;
    } else {
      compute(stage, *a);
    }
    ++stage.next;
    return true;
  }

  void compute(Stage& stage, const Timetable::Action& a) {
    const bool forward = a.kind == Kind::forward;
    const int passes = forward ? a.chunk : 2 * chunks_ - 1 - a.chunk;
    if (passes != 0 && passes != chunks_) {
      EXPECT_EQ(stage.buffers.at(a.input), Content(a.micro_batch, passes));
    }
    if (forward) stage.slots[a.slot] = {a.micro_batch, a.chunk};
    EXPECT_EQ(stage.slots.at(a.slot), Content(a.micro_batch, a.chunk));
    if (a.output >= 0) stage.buffers[a.output] = {a.micro_batch, passes + 1};
    finished_ += passes + 1 == (trains_ ? 2 : 1) * chunks_ ? 1 : 0;
  }

  int chunks_;
  bool trains_;
  std::vector<Stage> stages_;
  int finished_ = 0;
};

TEST(Timetable, EveryMicroBatchGetsThroughInItsOwnMemory) {
  for (int stages = 2; stages <= 7; ++stages) {
    for (int rounds = 1; rounds <= 4; ++rounds) {
      for (int count = 1; count <= 3 * stages + 1; ++count) {
        SCOPED_TRACE(testing::Message() << stages << " x " << rounds << " stages, " << count << " micro-batches");
        ASSERT_EQ(StrictPipeline(stages, rounds, count, /*trains=*/true).run(), count);
        ASSERT_EQ(StrictPipeline(stages, rounds, count, /*trains=*/false).run(), count);
      }
    }
  }
}

}  // namespace
}  // namespace mbridge
