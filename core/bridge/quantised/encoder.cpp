#include "core/bridge/quantised/encoder.hpp"

#include <cmath>

#include "core/base/log.hpp"

namespace mbridge::quantised {
namespace {

// Clipping E2M1 from 7 to 6 is no worse than its rounding between 4 and 6.
constexpr float kHarmlessExcess = 7.0F / 6;

// Rounding a scale down would clip the block's largest weight.
template <class Format>
float round_up_to(float value) {
  Format rounded = Format::from(value);
  if (float(rounded) < value) ++rounded.bits;
  return float(rounded);
}

float storable(float scale, DType dtype) {
  return dtype == DType::bf16  ? round_up_to<BFloat16>(scale)
         : dtype == DType::f16 ? round_up_to<Float16>(scale)
                               : scale;
}

// Each scale is one that the dtype holds exactly.
void store_scales(std::vector<float> scales, const Box& tile, DType dtype, const Box& box, const Strided& out) {
  if (is_plain_float(dtype))
    return deliver(tile, Strided::dense(reinterpret_cast<std::byte*>(scales.data()), DType::f32, tile.size), box, out);
  std::vector<std::byte> bytes(scales.size());
  for (size_t i = 0; i < scales.size(); ++i)
    bytes[i] = std::byte{dtype == DType::f8_e4m3 ? E4M3::from(scales[i]).bits : E8M0::at_least(scales[i]).bits};
  deliver(tile, Strided::dense(bytes.data(), dtype, tile.size), box, out);
}

int64_t kept_elements(const std::vector<float>& scales, const Segments& segments) {
  int64_t kept = 0;
  auto scale = scales.begin();
  for (int64_t row = 0; row < segments.rows; ++row) {
    for (int64_t column = 0; column < segments.columns; column += segments.length)
      kept += *scale++ < 0 ? std::min(segments.length, segments.columns - column) : 0;
  }
  return kept;
}

}  // namespace

size_t Encoder::add(const Target& target, size_t group) {
  if (target.packing.has_outer()) members_.emplace(group, targets_.size());
  group_of_.push_back(group);
  targets_.push_back(target);
  return targets_.size() - 1;
}

Encoder::Outer Encoder::outer(size_t target) {
  if (!targets_[target].packing.has_outer()) return {};
  std::unique_lock lock(outers_mutex_);
  if (const auto known = outers_.find(target); known != outers_.end()) return known->second;
  lock.unlock();
  const Outer chosen = choose_outer(target);
  lock.lock();
  if (outers_.emplace(target, chosen).second && !chosen.allows_keeping && targets_[target].original != nullptr) {
    log::warning("{} is encoded anew, as it or a projection that is served with it has outgrown their global scale",
                 targets_[target].name());
  }
  return chosen;
}

Encoder::Outer Encoder::choose_outer(size_t target) {
  float peak = 0;
  bool originals_suffice = targets_[target].original != nullptr;
  for (auto [member, end] = members_.equal_range(group_of_[target]); member != end; ++member) {
    const Target& each = targets_[member->second];
    const float own_peak = surveyor_.survey(member->second)->peaks[0];
    peak = std::max(peak, own_peak);
    if (!originals_suffice) continue;
    const BlockScheme& scheme = each.packing.scheme();
    const float reach = scheme.range() * scheme.effective_scale(E4M3::largest(), each.original_reader().read_outer());
    originals_suffice = std::isfinite(reach) && own_peak <= reach * kHarmlessExcess;
  }
  if (originals_suffice) return {targets_[target].original_reader().read_outer(), true};
  const Packing& packing = targets_[target].packing;
  return {storable(packing.scheme().outer_scale(peak), files_.tensor(packing.outer).dtype), false};
}

Measurement Encoder::surveyed(size_t target, const Box& blocks) {
  const Packing& packing = targets_[target].packing;
  const std::shared_ptr<const Measurement> all = surveyor_.survey(target);
  const Dims strides = dense_strides(packing.blocks_of(packing.whole()).size);
  Measurement part;
  for_each_position(blocks.size, 3, [&](const Dims& position) {
    const int64_t block = dot(blocks.offset, strides) + dot(position, strides);
    part.peaks.push_back(all->peaks[block]);
    part.untouched.push_back(all->untouched[block]);
  });
  return part;
}

Encoder::Choice Encoder::choose(size_t target, const Box& blocks, Measurement measured) {
  const Target& weight = targets_[target];
  const BlockScheme scheme = weight.packing.scheme();
  const DType dtype = files_.tensor(weight.packing.scales).dtype;
  const Outer outer = this->outer(target);
  Choice choice{std::move(measured.peaks), std::move(measured.untouched)};
  for (float& scale : choice.scales) scale = storable(scheme.block_scale(scale, outer.value), dtype);
  if (weight.original == nullptr || !outer.allows_keeping) {
    std::fill(choice.kept.begin(), choice.kept.end(), 0);
    return choice;
  }
  const std::vector<float> originals = weight.original_reader().read_scales(blocks);
  for (size_t i = 0; i < originals.size(); ++i) {
    if (choice.kept[i] != 0) choice.scales[i] = originals[i];
    if (std::isinf(choice.scales[i])) fail("{} is too large for scales of {}", weight.name(), name_of(dtype));
  }
  return choice;
}

void Encoder::encode(size_t target, const Box& tile, uint8_t* codes) {
  const Target& weight = targets_[target];
  const Packing& packing = weight.packing;
  const Box blocks = packing.blocks_of(tile);
  const Scratch scratch;
  std::optional<Values> values;
  if (weight.has_small_blocks()) values = weight.load(tile, scratch);
  Choice choice = choose(target, blocks, values ? measure(weight, tile, *values) : surveyed(target, blocks));

  const BlockScheme scheme = packing.scheme();
  const float outer = this->outer(target).value;
  for (size_t i = 0; i < choice.scales.size(); ++i)
    choice.scales[i] = choice.kept[i] != 0 ? -1 : scheme.effective_scale(choice.scales[i], outer);
  const std::vector<float> scales = packing.by_segment(std::move(choice.scales), tile);
  const Segments segments = packing.segments(tile);
  const int64_t kept = weight.original != nullptr ? kept_elements(scales, segments) : 0;
  const int64_t encoded = element_count(tile.size) - kept;
  if (kept > 0) weight.original_reader().read_codes(tile, codes);
  SquareSums sums;
  if (encoded > 0)
    sums =
        encode_segments(values ? *values : weight.load(tile, scratch), scales.data(), segments, scheme.element, codes);
  errors_.add(target, sums, encoded, kept);
}

void Encoder::read_codes(size_t target, const Box& box, const Strided& out) {
  const Packing& packing = targets_[target].packing;
  packing.for_each_tile(packing.region_of_codes(box), targets_[target].tall, [&](const Box& tile) {
    const Scratch scratch;
    auto* codes = reinterpret_cast<uint8_t*>(scratch.data());
    encode(target, tile, codes);
    if (packing.scheme().bits() == 4) {
      uint8_t* packed = codes + kTileElements;
      pack_nibbles(std::exchange(codes, packed), element_count(tile.size) / 2, packed);
    }
    const Box stored = packing.codes_of(tile);
    deliver(stored, Strided::dense(reinterpret_cast<std::byte*>(codes), packing.encoding.code_dtype(), stored.size),
            box, out);
  });
}

void Encoder::read_scales(size_t target, const Box& box, const Strided& out) {
  const Target& weight = targets_[target];
  const Packing& packing = weight.packing;
  const auto store = [&](const Box& blocks, Measurement measured) {
    store_scales(choose(target, blocks, std::move(measured)).scales, packing.scales_of(blocks, box.size.rank()),
                 files_.tensor(packing.scales).dtype, box, out);
  };
  const Box wanted = packing.blocks_of_scales(box);
  if (!weight.has_small_blocks())
    return for_each_tile(wanted, kTileElements, [&](const Box& blocks) { store(blocks, surveyed(target, blocks)); });
  packing.for_each_tile(packing.region_of_blocks(wanted), weight.tall, [&](const Box& tile) {
    const Scratch scratch;
    store(packing.blocks_of(tile), measure(weight, tile, weight.load(tile, scratch)));
  });
}

void Encoder::read_outer(size_t target, const Box& box, const Strided& out) {
  store_scales({outer(target).value}, box, DType::f32, box, out);
}

}  // namespace mbridge::quantised
