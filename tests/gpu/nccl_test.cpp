// NCCL takes one rank for each GPU, so one GPU can check only a rank that talks to itself.
#include <gtest/gtest.h>

#include <numeric>

#include "core/backends/open_backend.hpp"
#include "core/base/error.hpp"
#include "core/base/module.hpp"
#include "core/graph/transport.hpp"

namespace mbridge {
namespace {

using graph::Collective;

class Nccl : public testing::Test {
 protected:
  static constexpr int64_t kCount = 1 << 22;
  static constexpr size_t kBytes = kCount * sizeof(float);

  void SetUp() override {
    try {
      backend = open_backend("cuda");
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
    using Open = graph::Transport*(graph::Transport*, int, int, int, double);
    transport.reset(load_module<Open>("nccl", "mbridge_open_nccl_transport")(nullptr, 0, 1, 0, 60));
    transport->connect(alone);
    stream = backend->make_stream();
    std::iota(values.begin(), values.end(), 0.0F);
    from = backend->allocate(kBytes, Memory::device);
    to = backend->allocate(kBytes, Memory::device);
    stream->copy(from.get(), values.data(), kBytes);
  }

  std::vector<float> download(const Buffer& buffer) const {
    std::vector<float> found(kCount);
    stream->copy(found.data(), buffer.get(), kBytes);
    stream->synchronize();
    return found;
  }

  const graph::Group alone{};
  std::vector<float> values = std::vector<float>(kCount);
  std::unique_ptr<Backend> backend;
  Buffer from{nullptr, nullptr}, to{nullptr, nullptr};
  std::unique_ptr<Stream> stream;
  std::unique_ptr<graph::Transport> transport;
};

TEST_F(Nccl, AMessageComesAfterTheStreamsEarlierWorkAndBeforeItsLaterWork) {
  for (const graph::Group* group : {&alone, static_cast<const graph::Group*>(nullptr)}) {
    stream->fill(to.get(), 0xff, kBytes);
    const Collective message{
        .purpose = "a test", .sends = {{0, from.get(), kBytes}}, .receives = {{0, to.get(), kBytes}}, .group = group};
    transport->start(*stream, message)->wait(*stream);
    EXPECT_TRUE(download(to) == values);
  }
}

TEST_F(Nccl, TheCollectivesOfOneRankLeaveItsPartAsItIs) {
  for (const Collective::Kind kind : {Collective::Kind::all_gather, Collective::Kind::reduce_scatter}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const Tensor whole = Tensor::dense(from.get(), dtype, 1, 1, kCount);
      transport->start(*stream, {kind, "a test", {}, {}, &alone, whole})->wait(*stream);
      EXPECT_TRUE(download(from) == values);
    }
  }
}

// As when no token goes to another rank's experts, and none comes.
TEST_F(Nccl, AnExchangeMayHaveNoMessages) {
  transport->start(*stream, {.purpose = "a test", .group = &alone})->wait(*stream);
  EXPECT_TRUE(download(from) == values);
}

TEST_F(Nccl, IndicesAreNotSummedAsFloats) {
  const Tensor whole = Tensor::dense(from.get(), DType::i32, 1, 1, kCount);
  EXPECT_THROW(transport->start(*stream, {Collective::Kind::reduce_scatter, "a test", {}, {}, &alone, whole}), Error);
}

}  // namespace
}  // namespace mbridge
