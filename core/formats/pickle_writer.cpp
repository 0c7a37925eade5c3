#include "core/formats/pickle_writer.hpp"

#include <bit>

namespace mbridge::pickle {

static_assert(std::endian::native == std::endian::little, "checkpoints are read and written in the machine's order");

Writer::Writer() { op(Op::proto).number(2, 1); }

Writer& Writer::op(Op op) { return number(static_cast<uint8_t>(op), 1); }

Writer& Writer::number(uint64_t value, size_t size) {
  bytes_.append(reinterpret_cast<const char*>(&value), size);
  return *this;
}

Writer& Writer::integer(int64_t value) {
  if (value >= 0 && value < 256) return op(Op::binint1).number(value, 1);
  if (value == static_cast<int32_t>(value)) return op(Op::binint).number(value, 4);
  return op(Op::long1).number(8, 1).number(value, 8);
}

Writer& Writer::real(double value) {
  return op(Op::binfloat).number(__builtin_bswap64(std::bit_cast<uint64_t>(value)), 8);
}

Writer& Writer::text(std::string_view value) {
  op(Op::binunicode).number(value.size(), 4).bytes_ += value;
  return *this;
}

Writer& Writer::tuple_of(const Dims& values) {
  op(Op::mark);
  for (const int64_t value : values) integer(value);
  return op(Op::tuple);
}

Writer& Writer::word(std::string_view value) {
  const size_t start = bytes_.size();
  const std::string encoded = text(value).bytes_.substr(start);
  bytes_.resize(start);
  return repeatable(encoded);
}

Writer& Writer::global(std::string_view module, std::string_view name) {
  return repeatable(
      std::string(1, static_cast<char>(Op::global)).append(module).append("\n").append(name).append("\n"));
}

Writer& Writer::repeatable(const std::string& encoded) {
  const auto [entry, is_new] = memo_.try_emplace(encoded, memo_.size());
  const uint32_t slot = entry->second;
  if (is_new) bytes_ += encoded;
  return slot < 256 ? op(is_new ? Op::binput : Op::binget).number(slot, 1)
                    : op(is_new ? Op::long_binput : Op::long_binget).number(slot, 4);
}

std::string Writer::finish() {
  op(Op::stop).bytes_.shrink_to_fit();
  return std::move(bytes_);
}

}  // namespace mbridge::pickle
