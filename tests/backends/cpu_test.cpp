// The CPU back end, in each variant that this processor runs.
#include <gmock/gmock.h>

#include <atomic>
#include <cstdlib>

#include "core/backends/cpu/variants.hpp"
#include "core/backends/open_backend.hpp"
#include "core/backends/reference/reference.hpp"
#include "core/backends/suite/suite.hpp"
#include "core/backends/suite/trial.hpp"
#include "core/base/error.hpp"

namespace {
std::atomic<int64_t> allocations = 0;
}

// Exported, so that the modules use them too.
#pragma GCC visibility push(default)
__attribute__((noinline)) void* operator new(size_t bytes) {
  ++allocations;
  return malloc(bytes);
}
__attribute__((noinline)) void operator delete(void* memory) noexcept { free(memory); }
__attribute__((noinline)) void operator delete(void* memory, size_t /*bytes*/) noexcept { free(memory); }
#pragma GCC visibility pop

namespace mbridge {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// Each crosses a block size of the kernels that the standard cases stay within.
constexpr const char* larger_cases[] = {
    "linear tokens=203 inputs=40 outputs=700 bias=1 pad=3",
    "linear tokens=29 inputs=2101 outputs=83 bias=1 accumulate=1 scale=0.5",
    "linear tokens=1101 inputs=23 outputs=50",
    "linear tokens=10 inputs=1000 outputs=650 float_output=1",
    "linear tokens=7 inputs=1100 outputs=131 bias=1 accumulate=1 pad=1",
    "linear tokens=1 loads=1,0,8,9,200,3 inputs=70 outputs=150 bias=1",
    "rescale tokens=1 loads=30,9 width=600 bias=1",
    "embedding tokens=90 width=600 ids=7",
    "norm tokens=4200 width=24 residual=1",
    "activation kind=swiglu tokens=300 width=200",
    "rope tokens=90 heads=3 width=90 interleaved=1",
    "fp8_linear scaling=delayed tokens=130 inputs=260 outputs=20",
    "microscaled_linear format=mxfp8 tokens=131 inputs=270 outputs=20",
    "microscaled_linear format=nvfp4 tokens=131 inputs=150 outputs=140",
    "attention documents=801,3 heads=1 width=8",
    "attention documents=600,70 heads=3 kv_heads=1 width=6 value_width=5 window=130 sinks=1",
    "attention documents=530 heads=2 kv_heads=1 width=4 both_ways=1",
    "attention documents=1,90 earlier=1100,500 spare=2 heads=4 kv_heads=2 width=8",
    "attention documents=5 heads=300 kv_heads=1 width=8",
    "attention documents=20 heads=1 width=576 value_width=512",
    "convolution documents=20,1 width=300 taps=8 states=both",
    "scan documents=330,1 heads=6 groups=1 width=8 state=8 states=both",
    "linear_loss tokens=41 width=16 ids=9000 chunk=16",
    "linear_loss tokens=3 width=16 ids=20 chunk=1",
    "adamw count=100003 max_norm=1",
};

std::vector<std::string> all_cases() {
  auto cases = suite::standard_cases();
  for (const char* text : larger_cases) suite::add_in_both_dtypes(cases, text);
  return cases;
}

std::unique_ptr<Backend> open_cpu(int threads, const std::string& variant = "") {
  setenv("MBRIDGE_CPU_KERNELS", variant.c_str(), 1);
  return open_backend("cpu", 0, threads);
}

// A case's tensors, and a workspace for its ops.
struct Job {
  Job(Backend& backend, const std::string& text)
      : settings(text), stream(backend.make_stream()), trial(backend, *stream, settings) {
    suite::follow_recipe(settings, trial);
    for (const ops::Op& op : trial.all_ops()) bytes = std::max(bytes, backend.prepare(op).workspace_bytes);
    workspace = backend.allocate(bytes, Memory::device);
  }

  void run(const std::vector<ops::Op>& pass) const {
    for (const ops::Op& op : pass) stream->run(op, {workspace.get(), bytes});
  }

  std::vector<std::vector<std::byte>> results() {
    run(trial.all_ops());
    std::vector<std::vector<std::byte>> all;
    for (const auto& slot : trial.slots()) all.push_back(trial.download(slot));
    return all;
  }

  suite::Case settings;
  std::unique_ptr<Stream> stream;
  suite::Trial trial;
  size_t bytes = 0;
  Buffer workspace{nullptr, nullptr};
};

TEST(Cpu, EveryVariantMatchesTheReferenceOnAnyNumberOfThreads) {
  std::vector<std::unique_ptr<Backend>> backends;
  for (const int threads : {1, 2, 7}) backends.push_back(open_cpu(threads));
  for (const std::string& variant : cpu::usable_variants()) backends.push_back(open_cpu(3, variant));
  const auto reference = reference::make_backend();
  for (const std::string& text : all_cases()) {
    Job expected(*reference, text);
    expected.run(expected.trial.all_ops());
    for (const auto& backend : backends) {
      EXPECT_EQ(suite::run_case(*backend, text, {.expected = &expected.trial}).failure, "")
          << text << " on " << backend->description();
    }
  }
}

TEST(Cpu, ResultsRepeatBitForBit) {
  const auto backend = open_cpu(4);
  for (const std::string& text : all_cases()) {
    EXPECT_TRUE(Job(*backend, text).results() == Job(*backend, text).results()) << text;
  }
}

TEST(Cpu, OpsDoNotAllocate) {
  const auto backend = open_cpu(2);
  for (const std::string& text : all_cases()) {
    const Job job(*backend, text);
    const auto pass = job.trial.all_ops();
    const int64_t at_first = allocations;
    backend->prepare(pass.front());
    const int64_t before = allocations;
    ASSERT_GT(before, at_first) << "the module's allocations are not counted";
    job.run(pass);
    EXPECT_EQ(allocations, before) << text;
  }
}

TEST(Cpu, PreparingReadsNoTensor) {
  const auto backend = open_cpu(2);
  for (const std::string& text : all_cases()) {
    Job job(*backend, text);
    for (const auto& slot : job.trial.slots()) {
      job.stream->fill(slot.tensor.data, 0x7f, job.trial.download(slot).size());  // wild offsets and indices
    }
    size_t bytes = 0;
    for (const ops::Op& op : job.trial.all_ops()) bytes = std::max(bytes, backend->prepare(op).workspace_bytes);
    EXPECT_EQ(bytes, job.bytes) << text;
  }
}

// The gradient norm is what keeps a broken step from the weights, so no kernel may hide one.
TEST(Cpu, ANanReachesTheResults) {
  for (const std::string& variant : cpu::usable_variants()) {
    const auto backend = open_cpu(1, variant);
    for (const char* text :
         {"activation bf16 kind=clamped_glu tokens=1 width=8", "activation bf16 kind=relu_squared tokens=1 width=8",
          "attention bf16 documents=3 heads=1 width=8", "linear_loss bf16 tokens=1 width=8 ids=9",
          "fp8_linear bf16 scaling=delayed tokens=2 inputs=32 outputs=2",
          "microscaled_linear bf16 format=mxfp8 tokens=2 inputs=32 outputs=2",
          "microscaled_linear bf16 format=nvfp4 tokens=2 inputs=32 outputs=2"}) {
      const Job job(*backend, text);
      const auto& slots = job.trial.slots();
      for (const auto& slot : slots) {
        if (slot.name == "x" || slot.name == "q") reference::at(slot.tensor, 0) = NAN;
        if (slot.name == "y" || slot.name == "losses") reference::at(slot.tensor, 0) = 0;
      }
      job.run(job.trial.forward);
      for (const auto& slot : slots) {
        if (slot.name != "y" && slot.name != "losses") continue;
        EXPECT_TRUE(std::isnan(reference::at(slot.tensor, 0))) << text << " in " << variant;
      }
    }
  }
}

TEST(Cpu, ANormsGradientMayOverwriteThatOfItsSum) {
  const auto backend = open_cpu(2);
  Job job(*backend, "norm fp32 tokens=70 width=40 residual=1");
  job.run(job.trial.all_ops());
  auto op = std::get<ops::RmsNormBackward>(job.trial.backward.front());
  const Tensor apart = std::exchange(op.dx, op.dsum);
  job.run({op});
  EXPECT_EQ(memcmp(apart.data, op.dx.data, apart.count() * sizeof(float)), 0);
}

TEST(Cpu, RowsBeforeTheFirstExpertAreLeftAlone) {
  const auto backend = open_cpu(2);
  Job job(*backend, "linear fp32 tokens=0 loads=20,20 inputs=8 outputs=8");
  const auto& op = std::get<ops::Linear>(job.trial.forward.front());
  *op.expert_offsets.at<int32_t>() = 5;
  job.run(job.trial.forward);
  EXPECT_TRUE(std::isnan(*op.y.at<float>(4, 0, 7)));
  EXPECT_FALSE(std::isnan(*op.y.at<float>(5)));
}

TEST(Cpu, LeavesTheCallersSubnormalsAlone) {
  const auto backend = open_cpu(2);
  Job(*backend, "norm fp32 tokens=3 width=8").results();
  const volatile float tiny = 1e-38F;
  EXPECT_NE(bits_of(tiny / 16), 0);
}

TEST(Cpu, MeasuresItsPeak) {
  const auto backend = open_cpu(1);
  EXPECT_TRUE(backend->is_host());
  EXPECT_GT(backend->peak_flops(DType::bf16), 1e8);
  EXPECT_EQ(backend->peak_flops(DType::i32), 0);
}

TEST(Cpu, RefusesAVariantThatItCannotRun) {
  EXPECT_THAT([] { open_cpu(1, "mmx"); }, ThrowsMessage<Error>(HasSubstr("is 'mmx', but this processor runs only")));
}

}  // namespace
}  // namespace mbridge
