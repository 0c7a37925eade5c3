// The promises of the back-end interface that only a GPU can break. Without one, these are skipped.
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include <numeric>

#include "core/backends/open_backend.hpp"
#include "core/backends/suite/suite.hpp"
#include "core/backends/suite/trial.hpp"
#include "core/base/error.hpp"

namespace mbridge {
namespace {

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) GTEST_SKIP() << "there is no GPU";
    static const auto opened = open_backend("cuda");
    backend = opened.get();
    stream = backend->make_stream();
  }

  // Builds a case, hands `launch` a function that queues all its ops, and returns the bytes of its results.
  template <class Launch>
  std::vector<std::vector<std::byte>> results_of(const std::string& text, Launch launch) {
    suite::Case settings(text);
    suite::Trial trial(*backend, *stream, settings);
    suite::follow_recipe(settings, trial);
    size_t bytes = 0;
    for (const ops::Op& op : trial.all_ops()) bytes = std::max(bytes, backend->prepare(op).workspace_bytes);
    const Buffer workspace = backend->allocate(bytes, Memory::device);
    launch([&] {
      for (const ops::Op& op : trial.all_ops()) stream->run(op, {workspace.get(), bytes});
    });
    std::vector<std::vector<std::byte>> results;
    for (const auto& slot : trial.slots()) {
      // cuDNN adds up the queries' gradients with atomics.
      if (slot.is_result && slot.name != "dq") results.push_back(trial.download(slot));
    }
    return results;
  }

  Backend* backend = nullptr;
  std::unique_ptr<Stream> stream;
};

// A stream that is being captured refuses every call that would wait for the device or allocate on it.
TEST_F(Gpu, OpsNeitherWaitNorAllocateAndRepeatExactly) {
  auto* handle = static_cast<cudaStream_t>(stream->native_handle());
  const auto replay = [&](const auto& queue) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    ASSERT_EQ(cudaStreamBeginCapture(handle, cudaStreamCaptureModeGlobal), cudaSuccess);
    queue();
    ASSERT_EQ(cudaStreamEndCapture(handle, &graph), cudaSuccess);
    ASSERT_EQ(cudaGraphInstantiate(&runnable, graph), cudaSuccess);
    ASSERT_EQ(cudaGraphLaunch(runnable, handle), cudaSuccess);
    stream->synchronize();
    cudaGraphExecDestroy(runnable);
    cudaGraphDestroy(graph);
  };
  for (const std::string& text : suite::standard_cases()) {
    const auto replayed = results_of(text, replay);
    EXPECT_TRUE(replayed == results_of(text, [](const auto& queue) { queue(); })) << text;
  }
}

TEST_F(Gpu, AnEventOrdersTwoStreams) {
  constexpr int64_t count = 1 << 24;
  constexpr size_t bytes = count * sizeof(float);
  const Buffer host = backend->allocate(bytes, Memory::pinned), device = backend->allocate(bytes, Memory::device);
  auto* values = reinterpret_cast<float*>(host.get());
  std::iota(values, values + count, 0.0F);
  const auto uploads = backend->make_stream();
  const auto uploaded = backend->make_event();
  const Tensor x = Tensor::dense(device.get(), DType::f32, 1, 1, count);

  uploads->copy(device.get(), host.get(), bytes);
  uploads->record(*uploaded);
  stream->wait(*uploaded);
  stream->run(ops::Add{x, x, x}, {});
  stream->copy(host.get(), device.get(), bytes);
  stream->synchronize();
  for (int64_t i = 0; i < count; ++i) ASSERT_EQ(values[i], 2.0F * i);
}

// A rank whose experts no token chose has such tensors.
TEST_F(Gpu, ZeroBytesCanBeAllocatedCopiedAndFilled) {
  const Buffer host = backend->allocate(0, Memory::pinned), device = backend->allocate(0, Memory::device);
  stream->copy(device.get(), host.get(), 0);
  stream->fill(device.get(), 0, 0);
  stream->synchronize();
}

// A failed check of cuBLASLt leaves the results right, so the suite alone would not show it.
TEST_F(Gpu, OnlyBlackwellHasBlockScaledProducts) {
  int major = 0;
  ASSERT_EQ(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0), cudaSuccess);
  for (const std::string format : {"mxfp8", "nvfp4"}) {
    const suite::Outcome outcome =
        suite::run_case(*backend, "microscaled_linear bf16 tokens=160 inputs=288 outputs=96 bias=1 format=" + format);
    EXPECT_EQ(outcome.failure, "");
    EXPECT_THAT(outcome.plan.kernels, testing::Contains(testing::HasSubstr(major == 10 ? "block-scaled" : "emulated")));
  }
}

TEST_F(Gpu, RunningOutOfMemorySaysHowMuchAndDoesNoHarm) {
  EXPECT_THAT([&] { backend->allocate(2'000'000'000'000, Memory::device); },
              testing::ThrowsMessage<Error>(testing::ContainsRegex("out of memory on .*: 2.* TB needed, .* free")));
  EXPECT_EQ(suite::run_case(*backend, "norm bf16 tokens=3 width=16").failure, "");
}

}  // namespace
}  // namespace mbridge
