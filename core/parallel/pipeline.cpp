#include "core/parallel/pipeline.hpp"

namespace mbridge::parallel {

using graph::Batch;
using graph::Extent;
using Kind = Timetable::Action::Kind;

Pipeline::Pipeline(const graph::Runtime& runtime, graph::ResidentWeights& weights, const Layout& layout,
                   int micro_batches, bool trains, graph::Task::Head head)
    : runtime_(runtime),
      weights_(weights),
      layout_(layout),
      trains_(trains),
      timetable_(layout.pipeline, layout.virtual_stages, micro_batches, trains, runtime.placement.stage),
      boundaries_(layout.boundaries(runtime.graph)) {
  if (!trains) boundaries_.back() = runtime.graph.main_segments();
  const auto keep = [&](int count, size_t bytes, const char* purpose) {
    std::vector<graph::Executor::Kept> kept(count);
    for (auto& each : kept)
      each = runtime.executor.keep(purpose, Extent::vector(DType::u8, static_cast<int64_t>(bytes)));
    return kept;
  };
  size_t bytes = 0;
  for (int chunk = 1; chunk < layout.chunks(); ++chunk)
    bytes = std::max(bytes, crossing_extent(runtime, boundaries_[chunk], runtime.bounds.tokens).bytes());
  buffers_ = keep(timetable_.buffers, bytes, "communication");

  graph::Tally unused;
  const graph::Task task{.trains = trains,
                         .tally = &unused,
                         .loss_scales = std::vector<float>(runtime.graph.predictions()),
                         .head = std::move(head)};
  const Batch batch = Batch::largest(runtime.bounds);
  size_t held = 0;
  for (int chunk = runtime.placement.stage; chunk < layout.chunks(); chunk += layout.pipeline) {
    const Tensor in = crossing(chunk > 0 ? 0 : -1, chunk, batch),
                 out = crossing(chunk + 1 < layout.chunks() ? 0 : -1, chunk + 1, batch);
    if (const Flight flight = fly_forward(chunk, task, batch, nullptr, in, out); trains) {
      if (layout.pipeline > 1) plans_[chunk].pause = flight.frame->next;
      fly_backward(flight, out, in);
    }
    runtime.executor.adopt(plans_[chunk]);
    held = std::max(held, plans_[chunk].held_bytes);
  }
  slots_ = keep(timetable_.slots, held, "activations");
}

Tensor Pipeline::crossing(int buffer, int chunk, const Batch& batch) const {
  if (buffer < 0) return {};
  const Extent extent = crossing_extent(runtime_, boundaries_[chunk], std::ssize(batch.ids));
  return Tensor::dense(runtime_.executor[buffers_[buffer]].data, extent.dtype, extent.rows, extent.heads, extent.width);
}

Pipeline::Flight Pipeline::fly_forward(int chunk, const graph::Task& task, const Batch& batch, std::byte* held,
                                       const Tensor& in, const Tensor& out) {
  Flight flight{std::make_shared<graph::Frame>(graph::Frame{plans_[chunk], held}),
                std::make_unique<graph::Pass>(runtime_, task, batch, boundaries_[chunk], boundaries_[chunk + 1])};
  runtime_.executor.enter(flight.frame);
  flight.pass->forward(in, out);
  return flight;
}

void Pipeline::fly_backward(const Flight& flight, const Tensor& in, const Tensor& out) {
  runtime_.executor.enter(flight.frame);
  runtime_.executor.allocate({});  // marks the pause in the plan: what is released after this was held across it
  flight.pass->backward(in, out);
}

void Pipeline::run(const std::vector<Batch>& batches, const std::function<graph::Task(int)>& task) {
  std::vector<Flight> flights(slots_.size());
  std::vector<graph::Pending> transfers(buffers_.size());
  for (const Timetable::Action& action : timetable_.actions) {
    const Batch& batch = batches[action.micro_batch];
    const int buffer = std::max(action.input, action.output);
    for (const int each : {action.input, action.output}) {
      if (each >= 0) transfers[each].wait();
    }
    if (action.kind == Kind::forward) {
      auto* held = static_cast<std::byte*>(runtime_.executor[slots_[action.slot]].data);
      flights[action.slot] =
          fly_forward(action.chunk, task(action.micro_batch), batch, held, crossing(action.input, action.chunk, batch),
                      crossing(action.output, action.chunk + 1, batch));
      if (!trains_) flights[action.slot] = {};
    } else if (action.kind == Kind::backward) {
      weights_.is_last_backward = action.micro_batch + 1 == std::ssize(batches);
      fly_backward(std::exchange(flights[action.slot], {}), crossing(action.input, action.chunk + 1, batch),
                   crossing(action.output, action.chunk, batch));
    } else {
      const Tensor tensor = crossing(buffer, action.chunk, batch);
      const int peer =
          runtime_.placement.world.own() + (action.peer - runtime_.placement.stage) * layout_.stage_ranks();
      graph::Collective transfer{.purpose = "a micro-batch of the pipeline"};
      (action.kind == Kind::send ? transfer.sends : transfer.receives)
          .push_back({peer, tensor.data, graph::bytes_of(tensor)});
      transfers[buffer] = runtime_.collectives.exchange(transfer);
    }
  }
  for (const graph::Pending& transfer : transfers) transfer.wait();
}

size_t Pipeline::bytes_sent() const {
  const auto sends = std::count_if(timetable_.actions.begin(), timetable_.actions.end(),
                                   [](const Timetable::Action& action) { return action.kind == Kind::send; });
  return sends == 0 ? 0 : sends * graph::bytes_of(runtime_.executor[buffers_[0]]);
}

}  // namespace mbridge::parallel
