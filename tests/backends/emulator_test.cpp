// Our GPU kernels on the host. This program is built with AddressSanitizer and UndefinedBehaviorSanitizer.
#include <gmock/gmock.h>

#include "core/backends/cuda/kernels/lanes.hpp"
#include "core/backends/host_backend.hpp"
#include "core/backends/open_backend.hpp"
#include "core/backends/suite/suite.hpp"
#include "core/backends/suite/trial.hpp"
#include "core/base/error.hpp"

extern "C" mbridge::OpenBackend mbridge_open_backend;

namespace mbridge {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

std::unique_ptr<Backend> emulator() { return std::unique_ptr<Backend>(mbridge_open_backend(0, 0)); }

class Kernels : public testing::TestWithParam<std::string> {};

TEST_P(Kernels, MatchTheReference) { EXPECT_EQ(suite::run_case(*emulator(), GetParam()).failure, ""); }

INSTANTIATE_TEST_SUITE_P(, Kernels, testing::ValuesIn(suite::standard_cases()));

// The emulator with one fault after each op, to show that the suite notices.
class Faulty : public HostBackend {
 public:
  explicit Faulty(std::function<void(const ops::RmsNormBackward&)> fault) : fault_(std::move(fault)) {}

  std::string description() const override { return "a faulty back end"; }
  OpPlan prepare(const ops::Op& op) override { return sound_->prepare(op); }
  void run(const ops::Op& op, std::span<std::byte> workspace) override {
    sound_->make_stream()->run(op, workspace);
    if (const auto* backward = std::get_if<ops::RmsNormBackward>(&op)) fault_(*backward);
  }

 private:
  std::unique_ptr<Backend> sound_ = emulator();
  std::function<void(const ops::RmsNormBackward&)> fault_;
};

std::string failure_with(std::function<void(const ops::RmsNormBackward&)> fault) {
  Faulty backend(std::move(fault));
  return suite::run_case(backend, "norm fp32 tokens=40 width=64 pad=2").failure;
}

TEST(Suite, NoticesOneWrongElement) {
  EXPECT_THAT(failure_with([](auto& op) { *op.dx.template at<float>(39, 0, 63) += 0.01F; }), HasSubstr("dx is off"));
}

TEST(Suite, NoticesAWriteBetweenRows) {
  EXPECT_THAT(failure_with([](auto& op) { *op.dx.template at<float>(3, 0, 64) = 0; }), HasSubstr("dx is off"));
}

TEST(Suite, NoticesAChangedInput) {
  EXPECT_THAT(failure_with([](auto& op) { *op.dy.template at<float>() = 0; }), HasSubstr("dy is off"));
}

TEST(Emulator, ShowsAMissingBarrier) {
  const auto stale_reads = [](bool with_barrier) {
    int stale = 0;
    cuda::emulate({{2}, 64}, 64, sizeof(float), [&](void* shared) {
      if (cuda::thread_index() == 0) *static_cast<float*>(shared) = 1;
      if (with_barrier) cuda::sync_block();
      stale += *static_cast<float*>(shared) == 1 ? 0 : 1;
    });
    return stale;
  };
  EXPECT_EQ(stale_reads(true), 0);
  EXPECT_GT(stale_reads(false), 0);
}

TEST(Emulator, RefusesLanesThatPart) {
  const auto half_a_vote = [](void*) {
    if (cuda::thread_index() < 16) cuda::ballot(true);
  };
  EXPECT_THAT([&] { cuda::emulate({{1}, 32}, 32, 0, half_a_vote); }, ThrowsMessage<Error>(HasSubstr("lanes parted")));
}

TEST(Workspace, TooLittleIsAnErrorAndNotAnOverrun) {
  std::vector<float> values(8);
  const Tensor x = Tensor::dense(values.data(), DType::f32, 1, 1, 7);
  const auto backend = emulator();
  EXPECT_THAT(
      [&] {
        backend->make_stream()->run(ops::SumSquares{x, x.slice_columns(7, 1)}, {});
      },
      ThrowsMessage<Error>(HasSubstr("bytes of workspace")));
}

TEST(Add, MixesDtypesWithoutScalarAccess) {
  const suite::Outcome outcome = suite::run_case(*emulator(), "add bf16 tokens=3 width=16");
  EXPECT_THAT(outcome.plan.kernels, testing::ElementsAre("own kernels"));
}

// E2M1 has no code for these, so the scales must carry them to the gradient norm.
TEST(Microscaling, WhatIsNotFiniteStaysSoThroughAProduct) {
  for (const char* format : {"mxfp8", "nvfp4"}) {
    for (const float broken : {INFINITY, NAN}) {
      const auto backend = emulator();
      const auto stream = backend->make_stream();
      suite::Case settings(fmt::format("microscaled_linear fp32 format={} tokens=2 inputs=32 outputs=2", format));
      suite::Trial trial(*backend, *stream, settings);
      suite::follow_recipe(settings, trial);
      *std::get<ops::Microscale>(trial.forward.front()).x.at<float>() = broken;
      for (const ops::Op& op : trial.forward) {
        const size_t bytes = backend->prepare(op).workspace_bytes;
        stream->run(op, {backend->allocate(bytes, Memory::device).get(), bytes});
      }
      const float y = *std::get<ops::MicroscaledProduct>(trial.forward.back()).out.at<float>();
      EXPECT_FALSE(std::isfinite(y)) << format << " of " << broken;
    }
  }
}

TEST(Router, GivesABrokenTokenRealExperts) {
  std::vector<float> logits(40, NAN), weights(3);
  std::vector<int32_t> experts(3, -1);
  const ops::Route op{.logits = Tensor::dense(logits.data(), DType::f32, 1, 1, 40),
                      .experts = Tensor::dense(experts.data(), DType::i32, 1, 1, 3),
                      .weights = Tensor::dense(weights.data(), DType::f32, 1, 1, 3),
                      .groups = 4,
                      .kept_groups = 2};
  emulator()->make_stream()->run(op, {});
  EXPECT_THAT(experts, testing::ElementsAre(0, 1, 2));
  EXPECT_THAT(weights, testing::Each(testing::IsNan()));
}

}  // namespace
}  // namespace mbridge
