#pragma once

#include <vector>

namespace mbridge::parallel {

// What one pipeline stage does in a step, in order: Megatron's 1F1B, interleaved if there are virtual stages.
//
// All stages' work is simulated on one clock, and each transfer is started by both ends in the order of that clock. So
// no transport can deadlock on them, even one that runs transfers strictly one after the other.
struct Timetable {
  struct Action {
    enum class Kind { forward, backward, send, receive };

    Kind kind;
    int micro_batch;
    int chunk;        // of a transfer: the one whose input it is, or whose input's gradient
    int peer = -1;    // the stage at the other end of a transfer
    int slot = -1;    // where the micro-batch's activations are held
    int input = -1;   // buffers: what a pass reads, and what is received
    int output = -1;  // what a pass writes, and what is sent
  };

  Timetable(int stages, int virtual_stages, int micro_batches, bool trains, int stage);

  std::vector<Action> actions;
  int slots = 0;
  int buffers = 0;
  double bubble = 0;  // the share of the step for which a stage is idle, if all chunks take equally long
};

}  // namespace mbridge::parallel
