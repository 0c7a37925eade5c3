#include "core/bridge/offsets.hpp"

#include <bit>

namespace mbridge {
namespace {

// `visit` gets each tile of the box, and its elements in a buffer of its own.
template <class Visit>
void for_each_float_tile(const Source& source, size_t tensor, const Box& box, const Visit& visit) {
  const Scratch scratch;
  for_each_tile(box, Scratch::kBytes / sizeof(float), [&](const Box& tile) {
    source.read(tensor, tile, Strided::dense(scratch.data(), DType::f32, tile.size));
    visit(tile, std::span(reinterpret_cast<float*>(scratch.data()), element_count(tile.size)));
  });
}

class OffsetSource final : public Source {
 public:
  OffsetSource(std::shared_ptr<const Source> inner, const Description& description, int to)
      : inner_(std::move(inner)), offsets_(inner_->tensors().size()) {
    for (const TensorInfo& tensor : inner_->tensors()) add_tensor(tensor);
    for (size_t i = 0; i < description.traits.size(); ++i) {
      const double offset = description.traits[i].offset;
      const std::optional<size_t> found = find(description.parameters()[i].name);
      if (offset == 0 || !found) continue;
      offsets_[*found] = static_cast<float>(to == kMegatron ? offset : -offset);
      set_dtype(*found, DType::f32);
    }
  }

  void read(size_t tensor, const Box& box, const Strided& out) const override {
    if (offsets_[tensor] == 0) return inner_->read(tensor, box, out);
    for_each_float_tile(*inner_, tensor, box, [&](const Box& tile, std::span<float> values) {
      for (float& value : values) value += offsets_[tensor];
      copy_box(tile.size, Strided::dense(std::as_writable_bytes(values).data(), DType::f32, tile.size),
               out.from(difference(tile.offset, box.offset)));
    });
  }
  void confirm_reads() const override { inner_->confirm_reads(); }
  std::string origin(size_t tensor) const override { return inner_->origin(tensor); }
  std::string identity() const override { return inner_->identity(); }

 private:
  std::shared_ptr<const Source> inner_;
  std::vector<float> offsets_;
};

}  // namespace

std::shared_ptr<const Source> with_offsets(std::shared_ptr<const Source> parameters, const Description& description,
                                           int to) {
  const auto is_plain = [](const ParameterTraits& traits) { return traits.offset == 0; };
  if (std::ranges::all_of(description.traits, is_plain)) return parameters;
  return std::make_shared<OffsetSource>(std::move(parameters), description, to);
}

std::vector<std::string> changed_by_offsets(const Source& hf, const Description& description) {
  std::vector<std::string> names;
  for (const Piece& piece : description.mapping->pieces) {
    const auto offset = static_cast<float>(description.traits[piece.views[kMegatron].tensor].offset);
    if (offset == 0) continue;
    const std::string& name = description.hf_tensors()[piece.views[kHf].tensor].name;
    const auto changes = [offset](float value) {
      return std::bit_cast<uint32_t>(value + offset - offset) != std::bit_cast<uint32_t>(value);
    };
    bool changed = false;
    for_each_float_tile(
        hf, hf.find(name).value(), piece.views[kHf].bounds(piece.size),
        [&](const Box& /*tile*/, std::span<float> values) { changed |= std::ranges::any_of(values, changes); });
    if (changed) names.push_back(name);
  }
  return names;
}

}  // namespace mbridge
