#pragma once

#include "core/precision/formats.hpp"

// Block-scaled formats, for host and device. A matrix [out, in] is cut into blocks, of which the last in each
// direction may be short. A weight is its element times its block's effective scale.
namespace mbridge {

enum class Element : uint8_t { e4m3, e5m2, e2m1, int4 };  // int4 is stored plus 8

// A float32 for the whole matrix, which brings the blocks' scales into the range of E4M3.
enum class OuterScale : uint8_t { none, multiplies, divides };

constexpr int32_t kWholeAxis = INT32_MAX;

struct BlockScheme {
  Element element = Element::e4m3;
  int32_t rows = kWholeAxis;
  int32_t columns = kWholeAxis;
  bool power_of_two = false;  // of the scales
  OuterScale outer = OuterScale::none;

  MBRIDGE_HOST_DEVICE int bits() const { return element == Element::e2m1 || element == Element::int4 ? 4 : 8; }

  // The element that a block's largest magnitude is scaled to.
  MBRIDGE_HOST_DEVICE float range() const {
    return element == Element::e4m3   ? E4M3::largest()
           : element == Element::e5m2 ? E5M2::largest()
           : element == Element::e2m1 ? E2M1::largest()
                                      : 7.5F;
  }

  // For a matrix whose largest magnitude is `peak`.
  MBRIDGE_HOST_DEVICE float outer_scale(float peak) const {
    const float span = E4M3::largest() * range();
    if (peak < span * 0x1p-110F) return 1;                                // the effective scales would underflow
    return outer == OuterScale::divides ? 1 / peak * span : peak / span;  // rounded as PyTorch does
  }

  // The scale to store for a block whose largest magnitude is `peak`. It is never zero.
  MBRIDGE_HOST_DEVICE float block_scale(float peak, float outer_value = 1) const {
    const float exact = peak / range();
    if (power_of_two) return float(E8M0::at_least(exact));
    if (outer == OuterScale::none) return peak == 0 ? 1 : exact < 0x1p-126F ? 0x1p-126F : exact;
    const float relative = outer == OuterScale::divides ? exact * outer_value : exact / outer_value;
    return relative < 0x1p-9F ? 0x1p-9F : float(E4M3::saturate(relative));
  }

  MBRIDGE_HOST_DEVICE float effective_scale(float stored, float outer_value) const {
    return outer == OuterScale::divides ? stored / outer_value : stored * outer_value;
  }
};

constexpr BlockScheme kBlockFp8{Element::e4m3, 128, 128};
constexpr BlockScheme kMxfp8{Element::e4m3, 1, 32, true};
constexpr BlockScheme kMxfp4{Element::e2m1, 1, 32, true};
constexpr BlockScheme kNvfp4{Element::e2m1, 1, 16, false, OuterScale::divides};

}  // namespace mbridge
