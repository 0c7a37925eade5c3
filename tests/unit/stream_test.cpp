#include <gtest/gtest.h>

#include "core/bridge/mapped_source.hpp"
#include "core/formats/stored_source.hpp"
#include "core/io/file_image.hpp"
#include "tests/unit/random_boxes.hpp"

namespace mbridge::testing {
namespace {

// The definition: one bit at a time.
uint32_t plain_crc(std::span<const std::byte> bytes) {
  uint32_t crc = ~0U;
  for (const std::byte byte : bytes) {
    crc ^= static_cast<uint32_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0xEDB88320);
  }
  return ~crc;
}

// One tensor whose every element holds its own row-major number, in chunks of random layouts in one file.
class NumberedSource final : public StoredSource {
 public:
  NumberedSource(Chance& chance, const Dims& shape, bool damaged)
      : path_(::testing::TempDir() + "numbered" + std::to_string(getpid())) {
    std::vector<int32_t> content;
    std::vector<Chunk> chunks;
    for (const Box& box : chance.partition(Box::whole(shape), static_cast<int>(chance.between(0, 12)))) {
      StoredArray array{.offset = 4 * content.size(), .strides = chance.strides(box.size)};
      std::vector<int32_t> storage(extent(box.size, array.strides), -1);
      for (const Dims& at : positions(box.size))
        storage[dot(at, array.strides)] = dot(at, dense_strides(shape)) + dot(box.offset, dense_strides(shape));
      array.checked_offset = array.offset;
      array.checked_size = 4 * storage.size();
      array.crc = plain_crc(std::as_bytes(std::span(storage)));
      if (damaged) storage[chance.between(0, std::ssize(storage) - 1)] ^= 4;
      content.insert(content.end(), storage.begin(), storage.end());
      chunks.push_back({box, 0, array.offset, array.checked_size});
      arrays_[array.offset] = array;
    }
    write_file(path_, {reinterpret_cast<const char*>(content.data()), 4 * content.size()});
    files_.add(path_);
    add_stored({"numbers", shape, DType::i32}, chunks, "the test");
  }
  ~NumberedSource() override { std::filesystem::remove(path_); }

 private:
  StoredArray locate(size_t /*tensor*/, const Chunk& chunk, const Bytes& /*file*/) const override {
    return arrays_.at(chunk.offset);
  }

  Path path_;
  std::map<uint64_t, StoredArray> arrays_;
};

// Reads a random box into a random layout, and expects `number_at(position)` there and nothing elsewhere.
template <class NumberAt>
void check_read(Chance& chance, const Source& source, const NumberAt& number_at) {
  const Box box = chance.box_in(source.tensor(0).shape);
  const Dims strides = chance.strides(box.size);
  std::vector<int32_t> output(extent(box.size, strides), -7);
  std::vector<int32_t> expected = output;
  const Dims back = difference(Dims::filled(box.size.rank(), 0), box.offset);
  for (const Dims& at : positions(box.size)) expected[dot(at, strides)] = number_at(difference(at, back));
  source.read(0, box, {reinterpret_cast<std::byte*>(output.data()), DType::i32, strides});
  source.confirm_reads();
  ASSERT_TRUE(output == expected);
}

TEST(StoredSource, ReadsAnyBoxOfAnyChunking) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Chance chance(seed);
    const Dims shape = seed % 30 == 0 ? Dims{3, 400, 700} : chance.shape(20'000);  // also past the scratch buffer
    const NumberedSource source(chance, shape, false);
    for (int read = 0; read < 3; ++read)
      check_read(chance, source, [&](const Dims& at) { return dot(at, dense_strides(shape)); });
  }
}

TEST(StoredSource, NoticesDamageAnywhereInAChunkThatItTouched) {
  for (int seed = 0; seed < 100; ++seed) {
    Chance chance(seed);
    const NumberedSource source(chance, chance.shape(5000), true);
    EXPECT_THROW(check_read(chance, source, [](const Dims& /*at*/) { return 0; }), Error) << seed;
  }
}

// Interleaved along one axis on each side, cut into boxes, and with the axes in another order on the far side.
TEST(MappedSource, FollowsPermutedAndSteppedPieces) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Chance chance(seed);
    const Dims size = chance.shape(5000);
    const int rank = size.rank();
    const auto ways = static_cast<int>(chance.between(1, 3));
    const auto mapping = std::make_shared<Mapping>();
    std::array<View, 2> views;
    std::array<int, 2> woven{};
    std::array<bool, 2> alternating{};
    for (const int side : {0, 1}) {
      const std::vector<int> order = chance.order(rank);
      Dims shape = size;
      woven[side] = static_cast<int>(chance.between(0, rank - 1));
      alternating[side] = chance.between(0, 1) == 0;
      for (int k = 0; k < rank; ++k)
        shape[views[side].axis[k] = static_cast<int8_t>(order[k])] = size[k] * (k == woven[side] ? ways : 1);
      views[side].step[woven[side]] = alternating[side] ? ways : 1;
      mapping->tensors[side].push_back({"numbers", shape});
    }
    const auto place = [&](int side, int way, const Dims& at) {
      Dims position = at;
      for (int k = 0; k < rank; ++k)
        position[views[side].axis[k]] = k != woven[side]    ? at[k]
                                        : alternating[side] ? at[k] * ways + way
                                                            : at[k] + way * size[k];
      return position;
    };
    std::map<Dims, int64_t> numbers;
    for (int way = 0; way < ways; ++way) {
      for (const Box& box : chance.partition(Box::whole(size), 5)) {
        for (const int side : {0, 1}) views[side].origin = place(side, way, box.offset);
        mapping->pieces.push_back({box.size, views});
      }
      for (const Dims& at : positions(size))
        numbers[place(1, way, at)] = dot(place(0, way, at), dense_strides(mapping->tensors[0][0].shape));
    }
    const MappedSource mapped(std::make_shared<NumberedSource>(chance, mapping->tensors[0][0].shape, false), mapping,
                              1);
    for (int read = 0; read < 3; ++read) check_read(chance, mapped, [&](const Dims& at) { return numbers.at(at); });
  }
}

TEST(PiecewiseCrc, TakesPartsInAnyOrderAndMoreThanOnce) {
  for (int seed = 0; seed < 100; ++seed) {
    Chance chance(seed);
    std::vector<std::byte> bytes(chance.between(1, 50'000));
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(chance.between(0, 255));
    PiecewiseCrc crc(bytes.size());
    while (!crc.missing().empty()) {
      const Box part = chance.box_in({std::ssize(bytes)});
      crc.add(part.offset[0], std::span(bytes).subspan(part.offset[0], part.size[0]));
    }
    EXPECT_EQ(crc.value(), plain_crc(bytes)) << seed;
  }
}

struct BlankImage : FileImage {
  void fill(uint64_t /*offset*/, std::span<std::byte> /*window*/) override {}
};

TEST(Spans, AnyRanksAndAnyInterruptionsWriteEachPageOnce) {
  for (int seed = 0; seed < 200; ++seed) {
    Chance chance(seed);
    FileImages images;
    std::map<std::pair<size_t, uint64_t>, int> writes;
    for (size_t file = chance.between(1, 50); file > 0; --file) {
      FileImage& image = *images.emplace_back(std::make_unique<BlankImage>());
      for (int64_t cut = chance.between(0, 5); cut > 0; --cut)
        image.cuts.push_back(image.size += chance.between(1, 4) * kPage);
      image.size += chance.between(1, 3 * kPage);
      for (uint64_t page = 0; page < image.size; page += kPage) writes[{images.size() - 1, page}] = 0;
    }
    std::vector<Span> finished;
    for (std::vector<Span> pending; !(pending = spans_to_write(images, finished)).empty();) {
      const auto ranks = static_cast<int>(chance.between(1, 9));
      for (int rank = 0; rank < ranks; ++rank) {
        for (const std::vector<Span>& batch :
             batches_of(share_of(pending, rank, ranks), chance.between(1, 20) * kPage)) {
          if (chance.between(0, 3) == 0) break;
          finished.insert(finished.end(), batch.begin(), batch.end());
        }
      }
    }
    for (const Span& span : finished) {
      for (uint64_t page = span.begin; page < span.end; page += kPage) ++writes.at({span.image, page});
    }
    for (const auto& [page, count] : writes) ASSERT_EQ(count, 1) << seed;
  }
}

}  // namespace
}  // namespace mbridge::testing
