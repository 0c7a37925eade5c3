#pragma once

#include "core/backends/host_backend.hpp"

namespace mbridge::authoring {

// A host back end on which each pass chooses the experts that the first one did. A change of choice is a jump in the
// loss, and even the smallest step that fp32 can resolve often makes one.
class HeldRouting final : public HostBackend {
 public:
  explicit HeldRouting(std::unique_ptr<Backend> inner) : inner_(std::move(inner)), stream_(inner_->make_stream()) {}

  void begin_pass() { next_ = 0; }

  std::string description() const override { return inner_->description(); }
  OpPlan prepare(const ops::Op& op) override { return inner_->prepare(op); }

  void run(const ops::Op& op, std::span<std::byte> workspace) override {
    const auto* route = std::get_if<ops::Route>(&op);
    if (route != nullptr && next_ < biases_.size()) return repeat(*route, biases_[next_++], workspace);
    stream_->run(op, workspace);
    if (route != nullptr) remember(*route);
  }

 private:
  // Scores lie between 0 and 1, so a bias of 2 decides. It is no part of the weights that the experts get.
  void remember(const ops::Route& route) {
    std::vector<float>& bias = biases_.emplace_back(route.logits.count());
    for (int64_t t = 0; t < route.experts.rows; ++t) {
      for (int64_t k = 0; k < route.experts.width; ++k)
        bias.at(t * route.logits.width + *route.experts.at<int32_t>(t, 0, k)) = 2;
    }
    ++next_;
  }

  void repeat(const ops::Route& route, std::vector<float>& bias, std::span<std::byte> workspace) {
    for (int64_t t = 0; t < route.logits.rows; ++t) {
      ops::Route one = route;
      for (Tensor* each : {&one.logits, &one.experts, &one.weights}) *each = each->slice_rows(t, 1);
      one.bias = Tensor::dense(&bias.at(t * route.logits.width), DType::f32, 1, 1, route.logits.width);
      one.groups = one.kept_groups = 1;
      stream_->run(one, workspace);
    }
  }

  std::unique_ptr<Backend> inner_;
  std::unique_ptr<Stream> stream_;
  std::vector<std::vector<float>> biases_;  // by call, [T, E]
  size_t next_ = 0;
};

}  // namespace mbridge::authoring
