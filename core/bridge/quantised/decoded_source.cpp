#include "core/bridge/quantised/decoded_source.hpp"

#include "core/base/text.hpp"

namespace mbridge::quantised {
namespace {

bool is_scale_dtype(DType dtype, const BlockScheme& scheme) {
  if (scheme.outer != OuterScale::none) return dtype == DType::f8_e4m3;
  return is_plain_float(dtype) || dtype == DType::f8_e8m0 || (dtype == DType::u8 && scheme.power_of_two);
}

std::string weight_name(const TensorInfo& codes, const Encoding& encoding) {
  return codes.name.substr(0, codes.name.size() - encoding.codes.size());
}

// The packing, if the files hold all that the encoding needs, with the right dtypes and shapes.
std::optional<Packing> fit(const Source& files, size_t codes, const Encoding& encoding) {
  const TensorInfo& stored = files.tensor(codes);
  const int rank = stored.shape.rank() - (encoding.transposed ? 1 : 0);
  if (stored.dtype != encoding.code_dtype() || !stored.name.ends_with(encoding.codes) || rank < 2 || rank > 3)
    return {};
  Packing packing{encoding, Dims::filled(rank, 1), codes};
  packing.shape = packing.with_own_axes(packing.region_of_codes(Box::whole(stored.shape))).size;
  if (packing.codes_of(packing.whole()).size != stored.shape) return {};

  const std::string name = weight_name(stored, encoding);
  const std::optional<size_t> scales = files.find(name + std::string(encoding.scales));
  if (!scales || !is_scale_dtype(files.tensor(*scales).dtype, encoding.scheme)) return {};
  packing.scales = *scales;
  const Dims& shape = files.tensor(*scales).shape;
  const Box grid = packing.blocks_of(packing.whole());
  if (shape.rank() > rank || packing.blocks_of_scales(Box::whole(shape)) != grid) return {};
  packing.encoding.scheme.power_of_two |= files.tensor(*scales).dtype == DType::f8_e8m0;
  if (!packing.has_outer()) return packing;

  const std::optional<size_t> outer = files.find(name + std::string(encoding.outer));
  if (!outer || !is_plain_float(files.tensor(*outer).dtype) || element_count(files.tensor(*outer).shape) != 1 ||
      rank > 2)
    return {};
  packing.outer = *outer;
  return packing;
}

std::optional<Packing> recognise(const Source& files, size_t codes, const Declaration& declared) {
  std::optional<Packing> found;
  for (const Encoding& encoding : declared.encodings) {
    const std::optional<Packing> packing = fit(files, codes, encoding);
    if (!packing) continue;
    const auto first_block = [](const Packing& each) { return each.region_of_blocks(Box::whole({1, 1, 1})); };
    if (found && (first_block(*found) != first_block(*packing) || found->scales != packing->scales)) {
      fail("{} could be {} or {} by {}, and its tensors do not say which", files.tensor(codes).name,
           describe(found->scheme()), describe(packing->scheme()), declared.origin);
    }
    if (!found) found = packing;
  }
  return found;
}

[[noreturn]] void refuse_undecodable(const Source& files, size_t tensor, const Declaration& declared) {
  const std::string& name = files.tensor(tensor).name;
  const std::string module = name.substr(0, name.rfind('.') + 1);
  std::vector<std::string> found;
  for (const TensorInfo& each : files.tensors()) {
    if (each.name.starts_with(module))
      found.push_back(
          fmt::format("{} {} {}", each.name.substr(module.size()), name_of(each.dtype), to_string(each.shape)));
  }
  std::vector<std::string> schemes;
  for (const Encoding& encoding : declared.encodings) {
    const std::string text = describe(encoding.scheme);
    if (encoding.scheme.element != Element::e5m2 && std::find(schemes.begin(), schemes.end(), text) == schemes.end())
      schemes.push_back(text);
  }
  fail(
      "{} in {} cannot be decoded. {} declares {} ({}), but the module holds {}. Is a scale missing, or is the config "
      "from another model?",
      name, files.origin(tensor), declared.origin, declared.method, list_some(schemes), list_some(found));
}

bool is_transposed(const DecodedSource& decoded, std::optional<size_t> tensor) {
  const Packing* packing = tensor ? decoded.packing(*tensor) : nullptr;
  return packing != nullptr && packing->encoding.transposed;
}

bool any_transposed(const DecodedSource& decoded) {
  const std::vector<Encoding>& encodings = decoded.declared().encodings;
  return std::any_of(encodings.begin(), encodings.end(), [](const Encoding& each) { return each.transposed; });
}

}  // namespace

DecodedSource::DecodedSource(std::shared_ptr<const Source> files, Declaration declared, DType dtype)
    : files_(std::move(files)), declared_(std::move(declared)), dtype_(dtype) {
  std::vector<bool> is_part(files_->tensors().size());
  for (size_t i = 0; i < is_part.size(); ++i) {
    const std::optional<Packing> packing = recognise(*files_, i, declared_);
    if (!packing) continue;
    packings_.emplace(i, *packing);
    is_part[packing->scales] = true;
    if (packing->has_outer()) is_part[packing->outer] = true;
    // It repeats what the config says, and the weight's shape is checked against that.
    if (const auto shape = files_->find(weight_name(files_->tensor(i), packing->encoding) + "_shape")) {
      is_part[*shape] = true;
      extras_.push_back(*shape);
    }
  }
  for (size_t i = 0; i < is_part.size(); ++i) {
    TensorInfo tensor = files_->tensor(i);
    if (is_part[i]) continue;
    if (const auto found = packings_.find(i); found != packings_.end()) {
      tensor = {weight_name(tensor, found->second.encoding), found->second.shape, dtype};
    } else if (is_calibration(tensor.name)) {
      extras_.push_back(i);
      continue;
    } else if (!is_plain_float(tensor.dtype)) {
      refuse_undecodable(*files_, i, declared_);
    }
    if (find(tensor.name)) fail("{} is stored both plain and quantised in {}", tensor.name, files_->origin(i));
    add_tensor(std::move(tensor));
    stored_.push_back(i);
  }
}

const Packing* DecodedSource::packing(size_t tensor) const {
  const auto found = packings_.find(stored_[tensor]);
  return found == packings_.end() ? nullptr : &found->second;
}

std::map<std::string, size_t> DecodedSource::weights_by_scheme() const {
  std::map<std::string, size_t> counts;
  for (const auto& [codes, packing] : packings_) ++counts[describe(packing.scheme())];
  return counts;
}

std::string DecodedSource::identity() const {
  std::string text = fmt::format("{} decoded to {}", files_->identity(), name_of(dtype_));
  for (const Encoding& encoding : declared_.encodings) text += " " + describe(encoding.scheme);
  return text;
}

void DecodedSource::read(size_t tensor, const Box& box, const Strided& out) const {
  const Packing* packing = this->packing(tensor);
  if (packing == nullptr) return files_->read(stored_[tensor], box, out);
  const PackedReader reader(*files_, *packing);
  const Box region = packing->with_three_axes(box);
  const Strided target{out.data, out.dtype, box.size.rank() == 3 ? out.strides : out.strides.with_leading(0)};
  const DType computed = dtype_ == DType::bf16 ? DType::bf16 : DType::f32;
  const bool in_place = dtype_ == computed && out.dtype == computed && out.strides.back() == 1;
  packing->for_each_tile(region, /*tall=*/false, [&](const Box& tile) {
    if (in_place && intersection(tile, region) == tile)
      return reader.decode(tile,
                           {target.from(difference(tile.offset, region.offset)).data, computed, target.strides[1]});
    const Scratch scratch;
    Strided values = Strided::dense(scratch.data(), computed, tile.size);
    reader.decode(tile, {values.data, computed, tile.size[2]});
    // Whatever dtype is asked for, the values are those of the tensor's own.
    if (dtype_ != computed) {
      const Strided narrow{values.data + kTileElements * sizeof(float), dtype_, values.strides};
      copy_box(tile.size, std::exchange(values, narrow), narrow);
    }
    deliver(tile, values, region, target);
  });
}

Decoded open_quantised(const Checkpoint& checkpoint, DType dtype) {
  Declaration declared = read_declaration(checkpoint.hf_folder);
  if (declared.method.empty()) return nullptr;
  return std::make_shared<DecodedSource>(checkpoint.stored, std::move(declared), dtype);
}

// Transposing the mapping, and not the data, lets rows of codes be read whole.
std::shared_ptr<MappedSource> mapped(const Decoded& decoded, std::shared_ptr<const Mapping> mapping) {
  if (any_transposed(*decoded)) {
    const auto turned = std::make_shared<Mapping>(*mapping);
    for (Piece& piece : turned->pieces) {
      View& view = piece.views[0];
      if (!is_transposed(*decoded, decoded->find(mapping->tensors[0][view.tensor].name))) continue;
      const int last = view.origin.rank() - 1;
      view.origin = with_last_two_swapped(view.origin);
      for (int8_t& axis : view.axis) axis = axis == last ? last - 1 : axis == last - 1 ? last : axis;
    }
    mapping = turned;
  }
  return std::make_shared<MappedSource>(decoded, std::move(mapping), 1);
}

std::shared_ptr<const Source> in_model_order(const Decoded& decoded) {
  if (!any_transposed(*decoded)) return decoded;
  std::vector<TensorInfo> tensors(decoded->tensors().begin(), decoded->tensors().end());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (is_transposed(*decoded, i)) tensors[i].shape = with_last_two_swapped(tensors[i].shape);
  }
  return mapped(decoded, identity_mapping(std::move(tensors)));
}

std::shared_ptr<Mapping> identity_mapping(std::vector<TensorInfo> tensors) {
  auto mapping = std::make_shared<Mapping>();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Box whole = Box::whole(tensors[i].shape);
    const View view = View::trailing(i, whole.offset, whole.size.rank());
    if (element_count(whole.size) > 0) mapping->pieces.push_back({whole.size, {view, view}});
  }
  mapping->tensors[0] = tensors;
  mapping->tensors[1] = std::move(tensors);
  return mapping;
}

}  // namespace mbridge::quantised
