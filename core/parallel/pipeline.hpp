#pragma once

#include "core/graph/pass.hpp"
#include "core/graph/resident_weights.hpp"
#include "core/parallel/layout.hpp"
#include "core/parallel/timetable.hpp"

namespace mbridge::parallel {

// Runs a step's micro-batches through this rank's chunks of the model. One stage is the simplest pipeline.
class Pipeline {
 public:
  // Traces each chunk, and so plans its memory. Without training, multi-token prediction is left out.
  Pipeline(const graph::Runtime& runtime, graph::ResidentWeights& weights, const Layout& layout, int micro_batches,
           bool trains, graph::Task::Head head = nullptr);

  // `task` gives each micro-batch's. The last backward pass of a chunk starts to sum its gradients.
  void run(const std::vector<graph::Batch>& batches, const std::function<graph::Task(int micro_batch)>& task);

  const Timetable& timetable() const { return timetable_; }
  size_t bytes_sent() const;  // in a step, to other stages

 private:
  struct Flight {
    std::shared_ptr<graph::Frame> frame;
    std::unique_ptr<graph::Pass> pass;
  };

  Flight fly_forward(int chunk, const graph::Task& task, const graph::Batch& batch, std::byte* held, const Tensor& in,
                     const Tensor& out);
  void fly_backward(const Flight& flight, const Tensor& in, const Tensor& out);
  Tensor crossing(int buffer, int chunk, const graph::Batch& batch) const;

  const graph::Runtime& runtime_;
  graph::ResidentWeights& weights_;
  Layout layout_;
  bool trains_;
  Timetable timetable_;
  std::vector<size_t> boundaries_;
  std::map<int, graph::MemoryPlan> plans_;  // by chunk
  std::vector<graph::Executor::Kept> slots_, buffers_;
};

}  // namespace mbridge::parallel
