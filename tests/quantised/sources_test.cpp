// Any box of a decoded or encoded tensor, in any layout, must be that part of the whole.

#include <gtest/gtest.h>

#include <random>

#include "core/bridge/quantised/decoded_source.hpp"
#include "core/bridge/quantised/encoded_source.hpp"

namespace mbridge::quantised {
namespace {

class Noise final : public Source {
 public:
  explicit Noise(const Dims& shape) : values_(element_count(shape)) {
    add_tensor({"w", shape, DType::f32});
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    for (float& value : values_) value = normal(random);
  }

  void read(size_t index, const Box& box, const Strided& out) const override {
    const auto all = Strided::dense(reinterpret_cast<std::byte*>(values_.data()), DType::f32, tensor(index).shape);
    copy_box(box.size, all.from(box.offset), out);
  }
  void confirm_reads() const override {}
  std::string origin(size_t /*tensor*/) const override { return "memory"; }
  std::string identity() const override { return ""; }

 private:
  mutable std::vector<float> values_;
};

void expect_boxes_agree(const Source& source, size_t tensor, DType dtype) {
  const TensorInfo& info = source.tensor(tensor);
  std::vector<std::byte> whole(info.bytes());
  const Strided all = Strided::dense(whole.data(), info.dtype, info.shape);
  source.read(tensor, Box::whole(info.shape), all);
  std::mt19937 random(2);
  for (int trial = 0; trial < 30; ++trial) {
    Box box;
    Dims reversed;  // strides with the first axis densest
    for (const int64_t size : info.shape) {
      reversed.push_back(element_count(box.size));
      box.offset.push_back(random() % size);
      box.size.push_back(1 + random() % (size - box.offset.back()));
    }
    const Dims strides = trial % 2 == 0 ? dense_strides(box.size) : reversed;
    std::vector<std::byte> expected(element_count(box.size) * size_of(dtype));
    std::vector<std::byte> actual(expected.size());
    copy_box(box.size, all.from(box.offset), {expected.data(), dtype, strides});
    source.read(tensor, box, {actual.data(), dtype, strides});
    ASSERT_TRUE(actual == expected) << info.name << " at " << to_string(box.offset) << " of " << to_string(box.size);
  }
}

struct Case {
  const char* name;
  Encoding encoding;
  Dims shape;
};

class EachEncoding : public testing::TestWithParam<Case> {};

INSTANTIATE_TEST_SUITE_P(Sources, EachEncoding,
                         testing::Values(Case{"fp8", as_transformers(kBlockFp8), {2, 300, 333}},
                                         Case{"odd_blocks", as_transformers({Element::e5m2, 7, 50}), {40, 3001}},
                                         Case{"long_rows", as_transformers({Element::e4m3, 1}), {3, 70001}},
                                         Case{"mxfp8", as_transformers(kMxfp8), {3, 66048}},
                                         Case{"mxfp4_blocks", kMxfp4Blocks, {2, 224, 410}},
                                         Case{"nvfp4", as_compressed_tensors(kNvfp4), {400, 208}},
                                         Case{"int4", as_compressed_tensors({Element::int4, 1, 128}), {300, 264}}),
                         [](const auto& each) { return each.param.name; });

TEST_P(EachEncoding, GivesTheSameBitsWhateverBoxIsRead) {
  const auto& [name, encoding, shape] = GetParam();
  const auto encoded = std::make_shared<EncodedSource>(std::make_shared<Noise>(shape), nullptr, /*tall=*/true, 2);
  encoded->add_encoded(0, encoding, 0);
  for (size_t part = 0; part < encoded->tensors().size(); ++part)
    expect_boxes_agree(*encoded, part, encoded->tensor(part).dtype);

  for (const DType own : {DType::bf16, DType::f16}) {
    const auto decoded = in_model_order(std::make_shared<DecodedSource>(encoded, Declaration{"", "", {encoding}}, own));
    ASSERT_EQ(decoded->tensor(0).shape, shape);
    for (const DType asked : {own, DType::f32}) expect_boxes_agree(*decoded, 0, asked);
  }
}

}  // namespace
}  // namespace mbridge::quantised
