#include "core/parallel/timetable.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

namespace mbridge::parallel {
namespace {

using Action = Timetable::Action;
using Kind = Action::Kind;

struct Work {
  Action action;
  int start = -1, end = -1;
};
using Stages = std::vector<std::vector<Work>>;

// Micro-batches go through the virtual stages in groups of one for each stage.
std::vector<Work> order_of(int stages, int rounds, int micro_batches, bool trains, int stage, int extra_warm_up) {
  std::vector<Action> forwards, backwards;
  for (int first = 0; first < micro_batches; first += stages) {
    for (int round = 0; round < rounds; ++round) {
      for (int m = first; m < std::min(first + stages, micro_batches); ++m) {
        forwards.push_back({Kind::forward, m, round * stages + stage});
        if (trains) backwards.push_back({Kind::backward, m, (rounds - 1 - round) * stages + stage});
      }
    }
  }
  const size_t warm_up =
      extra_warm_up + (rounds == 1 ? stages - stage - 1 : 2 * (stages - stage - 1) + (rounds - 1) * stages);
  std::vector<Work> order;
  for (size_t i = 0; i < forwards.size() + warm_up; ++i) {
    if (i < forwards.size()) order.push_back({forwards[i]});
    if (trains && i >= warm_up) order.push_back({backwards[i - warm_up]});
  }
  return order;
}

// A backward pass takes twice as long as a forward one. Returns false if the stages would wait for each other.
bool simulate(Stages& stages, int chunks, int micro_batches) {
  std::vector<int> ends(static_cast<size_t>(2) * chunks * micro_batches, -1);
  // A micro-batch's passes form one chain: forward through the chunks, and back.
  const auto link = [&](const Action& a) {
    return a.micro_batch * 2 * chunks + (a.kind == Kind::forward ? a.chunk : 2 * chunks - 1 - a.chunk);
  };
  std::vector<size_t> next(stages.size());
  for (bool moved = true; moved;) {
    moved = false;
    for (size_t s = 0; s < stages.size(); ++s) {
      for (size_t& i = next[s]; i < stages[s].size(); ++i, moved = true) {
        Work& work = stages[s][i];
        const int own = link(work.action), ready = own % (2 * chunks) == 0 ? 0 : ends[own - 1];
        if (ready < 0) break;
        work.start = std::max(ready, i > 0 ? stages[s][i - 1].end : 0);
        ends[own] = work.end = work.start + (work.action.kind == Kind::forward ? 1 : 2);
      }
    }
  }
  return std::all_of(stages.begin(), stages.end(), [](const std::vector<Work>& each) { return each.back().end >= 0; });
}

// This stage's passes, and the transfers into and out of it, each transfer before any pass that starts when it does.
std::vector<Action> with_transfers(const Stages& stages, int chunks, int stage) {
  const auto count = static_cast<int>(stages.size());
  std::map<std::tuple<int, bool, int>, Action> timed;
  for (int from = 0; from < count; ++from) {
    for (const Work& work : stages[from]) {
      const Action& a = work.action;
      if (from == stage) timed[{work.start, true, from}] = a;
      const int target = a.chunk + (a.kind == Kind::forward ? 1 : -1), to = target % count;
      if (target < 0 || target == chunks || (from != stage && to != stage)) continue;
      timed[{work.end, false, from}] = {from == stage ? Kind::send : Kind::receive, a.micro_batch,
                                        std::max(a.chunk, target), from == stage ? to : from};
    }
  }
  std::vector<Action> actions;
  actions.reserve(timed.size());
  for (const auto& [time, action] : timed) actions.push_back(action);
  return actions;
}

class Numbers {
 public:
  int take() { return free_.empty() ? count++ : free_.extract(free_.begin()).value(); }
  void give_back(int number) {
    if (number >= 0) free_.insert(number);
  }

  int count = 0;

 private:
  std::set<int> free_;
};

}  // namespace

Timetable::Timetable(int stages, int virtual_stages, int micro_batches, bool trains, int stage) {
  const int chunks = stages * virtual_stages;
  Stages all(stages);
  // A last group of micro-batches that is not full can need a longer warm-up.
  for (int extra = 0; extra == 0 || !simulate(all, chunks, micro_batches); ++extra) {
    for (int s = 0; s < stages; ++s) all[s] = order_of(stages, virtual_stages, micro_batches, trains, s, extra);
  }
  int length = 0;
  for (const std::vector<Work>& each : all) length = std::max(length, each.back().end);
  bubble = 1 - (trains ? 3.0 : 1.0) * virtual_stages * micro_batches / length;
  actions = with_transfers(all, chunks, stage);

  Numbers held, transferred;
  std::map<std::pair<int, int>, int> slot_of, received, made;  // by micro-batch and chunk
  std::vector<int> sent;
  for (Action& a : actions) {
    const auto take_from = [&](auto& buffers_by_key, int chunk) {
      const auto found = buffers_by_key.extract({a.micro_batch, chunk});
      return found ? found.mapped() : -1;
    };
    if (a.kind == Kind::receive) received[{a.micro_batch, a.chunk}] = a.input = transferred.take();
    if (a.kind == Kind::send) sent.push_back(a.output = take_from(made, a.chunk));
    if (a.kind == Kind::receive || a.kind == Kind::send) continue;

    const bool forward = a.kind == Kind::forward;
    a.slot = forward ? slot_of[{a.micro_batch, a.chunk}] = held.take() : take_from(slot_of, a.chunk);
    a.input = take_from(received, forward ? a.chunk : a.chunk + 1);
    const int boundary = forward ? a.chunk + 1 : a.chunk;
    if (boundary > 0 && boundary < chunks) made[{a.micro_batch, boundary}] = a.output = transferred.take();
    if (!forward || !trains) held.give_back(a.slot);
    transferred.give_back(a.input);
    // What was sent has had this pass's time to arrive.
    for (; !sent.empty(); sent.pop_back()) transferred.give_back(sent.back());
  }
  slots = held.count;
  buffers = transferred.count;
}

}  // namespace mbridge::parallel
