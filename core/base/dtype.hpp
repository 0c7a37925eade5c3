#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace mbridge {

enum class DType : uint8_t {
  f32,
  f16,
  bf16,
  f64,
  f8_e4m3,
  f8_e5m2,
  f8_e8m0,
  i8,
  i16,
  i32,
  i64,
  u8,
  u16,
  u32,
  u64,
  boolean
};

struct DTypeInfo {
  DType dtype;
  int size;                     // bytes
  std::string_view torch_name;  // also the name that users see
  std::string_view safetensors_name;
  std::string_view torch_storage;  // empty where PyTorch has no typed storage
};

const DTypeInfo& info(DType dtype);
inline int size_of(DType dtype) { return info(dtype).size; }
inline std::string_view name_of(DType dtype) { return info(dtype).torch_name; }

// Looks a dtype up by one of its spellings: find_dtype(&DTypeInfo::safetensors_name, "BF16").
std::optional<DType> find_dtype(std::string_view DTypeInfo::*spelling, std::string_view name);

// A dtype whose values are weights as they stand, with no scale stored elsewhere.
inline bool is_plain_float(DType dtype) { return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16; }

}  // namespace mbridge
