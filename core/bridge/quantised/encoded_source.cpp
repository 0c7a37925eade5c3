#include "core/bridge/quantised/encoded_source.hpp"

namespace mbridge::quantised {

EncodedSource::EncodedSource(std::shared_ptr<const Source> values, std::shared_ptr<const Source> original, bool tall,
                             int threads)
    : values_(std::move(values)),
      original_(std::move(original)),
      tall_(tall),
      encoder_(original_ ? *original_ : *this, threads) {}

void EncodedSource::add_part(TensorInfo info, Part part) {
  parts_.push_back(part);
  add_tensor(std::move(info));
}

void EncodedSource::add_plain(size_t tensor) { add_part(values_->tensor(tensor), {Role::plain, tensor}); }

void EncodedSource::add_extra(size_t original_tensor) {
  add_part(original_->tensor(original_tensor), {Role::extra, original_tensor});
}

void EncodedSource::add_target(size_t tensor, const Packing& packing, const std::array<TensorInfo, 3>& parts,
                               size_t group) {
  const bool tall = tall_ && packing.encoding.transposed;
  const size_t target = encoder_.add({packing, values_.get(), tensor, tall, original_.get()}, group);
  add_part(parts[0], {Role::codes, target});
  add_part(parts[1], {Role::scales, target});
  if (packing.has_outer()) add_part(parts[2], {Role::outer, target});
}

void EncodedSource::add_encoded(size_t tensor, const Encoding& encoding, size_t group) {
  const TensorInfo& weight = values_->tensor(tensor);
  const size_t next = tensors().size();
  const Packing packing{encoding, encoding.matrix_shape(weight.shape), next, next + 1, next + 2};
  const auto name = [&](std::string_view suffix) { return weight.name + std::string(suffix); };
  const DType scale_dtype = packing.has_outer()            ? DType::f8_e4m3
                            : encoding.scheme.power_of_two ? DType::u8
                                                           : DType::f32;
  add_target(tensor, packing,
             {{{name(encoding.codes), packing.codes_of(packing.whole()).size, encoding.code_dtype()},
               {name(encoding.scales), packing.with_own_axes(packing.blocks_of(packing.whole())).size, scale_dtype},
               {name(encoding.outer), {1}, DType::f32}}},
             group);
}

void EncodedSource::add_restored(size_t tensor, const Packing& packing, size_t group) {
  const Source& files = *original_;
  add_target(tensor, packing, {files.tensor(packing.codes), files.tensor(packing.scales), files.tensor(packing.outer)},
             group);
}

void EncodedSource::read(size_t tensor, const Box& box, const Strided& out) const {
  const auto [role, index] = parts_[tensor];
  switch (role) {
    case Role::plain: return values_->read(index, box, out);
    case Role::extra: return original_->read(index, box, out);
    case Role::codes: return encoder_.read_codes(index, box, out);
    case Role::scales: return encoder_.read_scales(index, box, out);
    case Role::outer: return encoder_.read_outer(index, box, out);
  }
}

void EncodedSource::confirm_reads() const {
  values_->confirm_reads();
  if (original_) original_->confirm_reads();
}

std::string EncodedSource::origin(size_t tensor) const {
  const auto [role, index] = parts_[tensor];
  if (role == Role::extra) return original_->origin(index);
  return values_->origin(value_of(tensor));
}

size_t EncodedSource::value_of(size_t tensor) const {
  const auto [role, index] = parts_[tensor];
  return role == Role::plain ? index : encoder_.target(index).tensor;
}

// The format is in the config, which is part of a job's fingerprint. The dtypes that were encoded are not.
std::string EncodedSource::identity() const {
  std::string text = values_->identity() + (original_ ? original_->identity() : "");
  for (const TensorInfo& tensor : values_->tensors()) text += static_cast<char>(tensor.dtype);
  return text;
}

}  // namespace mbridge::quantised
