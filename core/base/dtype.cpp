#include "core/base/dtype.hpp"

#include <array>

namespace mbridge {
namespace {

// In the order of the enum.
constexpr std::array<DTypeInfo, 16> kDTypes{{
    {DType::f32, 4, "float32", "F32", "FloatStorage"},
    {DType::f16, 2, "float16", "F16", "HalfStorage"},
    {DType::bf16, 2, "bfloat16", "BF16", "BFloat16Storage"},
    {DType::f64, 8, "float64", "F64", "DoubleStorage"},
    {DType::f8_e4m3, 1, "float8_e4m3fn", "F8_E4M3", ""},
    {DType::f8_e5m2, 1, "float8_e5m2", "F8_E5M2", ""},
    {DType::f8_e8m0, 1, "float8_e8m0fnu", "F8_E8M0", ""},
    {DType::i8, 1, "int8", "I8", "CharStorage"},
    {DType::i16, 2, "int16", "I16", "ShortStorage"},
    {DType::i32, 4, "int32", "I32", "IntStorage"},
    {DType::i64, 8, "int64", "I64", "LongStorage"},
    {DType::u8, 1, "uint8", "U8", "ByteStorage"},
    {DType::u16, 2, "uint16", "U16", ""},
    {DType::u32, 4, "uint32", "U32", ""},
    {DType::u64, 8, "uint64", "U64", ""},
    {DType::boolean, 1, "bool", "BOOL", "BoolStorage"},
}};

}  // namespace

const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }

std::optional<DType> find_dtype(std::string_view DTypeInfo::*spelling, std::string_view name) {
  for (const DTypeInfo& candidate : kDTypes) {
    if (!name.empty() && candidate.*spelling == name) return candidate.dtype;
  }
  return std::nullopt;
}

}  // namespace mbridge
