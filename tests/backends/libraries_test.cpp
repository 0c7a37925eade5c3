// The kernels around the calls of NVIDIA's libraries, with a stand-in that follows cuBLASLt's manual.
#include <gmock/gmock.h>

#include "core/backends/cuda/block_scaled_check.hpp"
#include "core/backends/host_backend.hpp"
#include "core/backends/reference/reference.hpp"
#include "core/backends/suite/suite.hpp"
#include "core/backends/suite/trial.hpp"
#include "core/base/error.hpp"

namespace mbridge::cuda {
namespace {

using ops::MicroFormat;
using testing::Contains;
using testing::HasSubstr;
using testing::Not;

enum class Fault { none, reads_scales_by_rows, ignores_alpha, ignores_beta, has_no_kernel };

class StandIn : public Libraries {
 public:
  explicit StandIn(Fault fault) : fault_(fault) {}

  bool multiply(Context& context, const Product& p) override {
    if (p.form != Product::Form::forward || (p.bias && (p.expert_offsets || p.bias.dtype != p.out.dtype))) return false;
    if (!context.preparing()) compute(ops::Linear{p.a, p.b, p.bias, p.expert_offsets, p.out, p.scale, p.accumulate});
    context.note("the stand-in");
    return true;
  }

  bool multiply(Context& context, const TiledProduct& product) override {
    if (fault_ == Fault::has_no_kernel) return false;
    if (context.preparing()) return true;
    ops::MicroscaledProduct op = product.op;
    const std::vector<uint8_t> a = read_scales(op.a), b = read_scales(op.b);
    float one = 1, outer = 1;
    op.a.outer_scale.data = &outer;
    op.b.outer_scale.data = &one;
    if (product.alpha != nullptr) {
      outer = fault_ == Fault::ignores_alpha ? 1 : 1 / *product.alpha;
      op.accumulate = *product.beta == 1;
    }
    op.accumulate = op.accumulate && fault_ != Fault::ignores_beta;
    compute(op);
    return true;
  }

  bool multiply(Context& /*context*/, const ops::QuantizedProduct& /*product*/) override { return false; }
  bool attend(Context& /*context*/, const ops::Attention& /*op*/) override { return false; }
  bool attend(Context& /*context*/, const ops::AttentionBackward& /*op*/) override { return false; }

 private:
  static void compute(const ops::Op& op) { reference::make_backend()->make_stream()->run(op, {}); }

  // Points the matrix at its scales by rows. Like cuBLASLt, it has only their address and the size of the codes.
  std::vector<uint8_t> read_scales(ops::Microscaled& matrix) const {
    const int64_t rows = matrix.codes.rows,
                  blocks = matrix.codes.width / (matrix.format == MicroFormat::mxfp8 ? 32 : 8);
    const int64_t inner_size = round_up(blocks, 4);
    std::vector<uint8_t> scales;
    for (int64_t outer = 0; outer < round_up(rows, 128); ++outer) {
      for (int64_t inner = 0; inner < inner_size; ++inner) {
        const int64_t tile = (inner / 4 * 4 + outer / 128 * inner_size) * 128;
        const int64_t offset = outer % 32 * 16 + outer % 128 / 32 * 4 + inner % 4;
        const uint8_t scale = matrix.scales.at<uint8_t>()[tile + offset];
        if (outer < rows && inner < blocks) {
          const bool by_rows = fault_ == Fault::reads_scales_by_rows;
          scales.push_back(by_rows ? matrix.scales.at<uint8_t>()[outer * inner_size + inner] : scale);
        } else if (scale != 0) {
          fail("the padding of the scales is not zero");
        }
      }
    }
    matrix.scales = Tensor::dense(scales.data(), matrix.scales.dtype, rows, 1, blocks);
    return scales;
  }

  Fault fault_;
};

struct Blackwell : HostBackend {
  explicit Blackwell(Fault fault = Fault::none) : libraries(fault) {}

  std::string description() const override { return "the emulator with libraries"; }
  OpPlan prepare(const ops::Op& op) override { return Context::prepare(device, op); }
  void run(const ops::Op& op, std::span<std::byte> workspace) override { Context::run(device, op, nullptr, workspace); }

  StandIn libraries;
  Device device{2, 100, &libraries, {MicroFormat::mxfp8, MicroFormat::nvfp4}};
};

std::set<std::string> kernels_of_passing(const std::string& text) {
  Blackwell backend;
  const suite::Outcome outcome = suite::run_case(backend, text);
  EXPECT_EQ(outcome.failure, "") << text;
  return outcome.plan.kernels;
}

TEST(Libraries, ABiasThatTheyRefuseIsAddedAfterTheirProduct) {
  EXPECT_THAT(kernels_of_passing("linear bf16 tokens=5 inputs=16 outputs=8 bias=1 float_output=1"),
              Contains("the stand-in"));
  EXPECT_THAT(kernels_of_passing("linear bf16 tokens=2 loads=3,0,9 inputs=16 outputs=8 bias=1"),
              Contains("the stand-in"));
}

TEST(BlockScaled, ScalesReachTheLibraryInItsLayout) {
  for (const auto& [format, name] : {std::pair{"mxfp8", "MXFP8"}, {"nvfp4", "NVFP4"}}) {
    const auto kernels = kernels_of_passing(
        fmt::format("microscaled_linear bf16 format={} tokens=32 inputs=160 outputs=288 bias=1", format));
    EXPECT_THAT(kernels, Contains(fmt::format("block-scaled {}", name)));
    EXPECT_THAT(kernels, Not(Contains(HasSubstr("emulated"))));
  }
}

TEST(BlockScaled, OtherSizesAreEmulated) {
  const auto kernels = kernels_of_passing("microscaled_linear bf16 format=nvfp4 tokens=13 inputs=40 outputs=24");
  EXPECT_THAT(kernels, Contains("emulated NVFP4"));
  EXPECT_THAT(kernels, Not(Contains(HasSubstr("block-scaled"))));
}

TEST(BlockScaled, TheWorkspaceAlsoServesFewerTokensThatAreEmulated) {
  const auto plan_weight_gradient = [](int tokens) {
    Blackwell backend;
    const auto stream = backend.make_stream();
    suite::Case settings(fmt::format("microscaled_linear bf16 format=nvfp4 tokens={} inputs=64 outputs=64", tokens));
    suite::Trial trial(backend, *stream, settings);
    suite::follow_recipe(settings, trial);
    return backend.prepare(trial.backward.back());
  };
  const OpPlan most = plan_weight_gradient(64), fewer = plan_weight_gradient(48);
  EXPECT_THAT(most.kernels, Contains("block-scaled NVFP4"));
  EXPECT_THAT(fewer.kernels, Contains("emulated NVFP4"));
  EXPECT_GE(most.workspace_bytes, fewer.workspace_bytes);
}

bool passes_check(Fault fault, MicroFormat format) {
  Blackwell backend(fault);
  return block_scaled_products_work(backend, backend.device, format);
}

TEST(BlockScaled, TheCheckPassesASoundLibrary) {
  EXPECT_TRUE(passes_check(Fault::none, MicroFormat::mxfp8));
  EXPECT_TRUE(passes_check(Fault::none, MicroFormat::nvfp4));
}

TEST(BlockScaled, TheCheckRefusesAFaultyOneAloud) {
  for (const auto& [fault, format] : {std::pair{Fault::reads_scales_by_rows, MicroFormat::mxfp8},
                                      {Fault::ignores_alpha, MicroFormat::nvfp4},
                                      {Fault::ignores_beta, MicroFormat::nvfp4},
                                      {Fault::has_no_kernel, MicroFormat::mxfp8}}) {
    testing::internal::CaptureStderr();
    EXPECT_FALSE(passes_check(fault, format));
    EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("products will be emulated"));
  }
}

}  // namespace
}  // namespace mbridge::cuda
