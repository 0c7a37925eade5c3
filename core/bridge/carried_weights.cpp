#include "core/bridge/carried_weights.hpp"

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/offsets.hpp"

namespace mbridge {
namespace {

// Each parameter comes from the first source that has it.
class JoinedSource final : public Source {
 public:
  JoinedSource(const std::vector<TensorInfo>& parameters, std::shared_ptr<const Source> first,
               std::shared_ptr<const Source> second)
      : first_(std::move(first)), second_(std::move(second)) {
    for (const TensorInfo& parameter : parameters) {
      const Source* holder = first_->find(parameter.name) ? first_.get() : second_.get();
      const Place& place = places_.emplace_back(Place{holder, holder->find(parameter.name).value()});
      add_tensor(holder->tensor(place.tensor));
    }
  }

  void read(size_t tensor, const Box& box, const Strided& out) const override {
    places_[tensor].holder->read(places_[tensor].tensor, box, out);
  }
  void confirm_reads() const override {
    first_->confirm_reads();
    second_->confirm_reads();
  }
  std::string origin(size_t tensor) const override { return places_[tensor].holder->origin(places_[tensor].tensor); }
  std::string identity() const override { return first_->identity() + second_->identity(); }

 private:
  struct Place {
    const Source* holder;
    size_t tensor;
  };

  std::shared_ptr<const Source> first_, second_;
  std::vector<Place> places_;
};

}  // namespace

std::optional<Description> without_carried(const Description& description) {
  std::set<size_t> carried;
  for (const DescribedOp& op : *description.ops) {
    if (op.name == "carry") carried.insert(op.parameters.begin(), op.parameters.end());
  }
  if (carried.empty()) return std::nullopt;
  Description rest{.images = description.images};
  for (size_t i = 0; i < description.parameters().size(); ++i) {
    if (carried.contains(i)) continue;
    rest.mapping->tensors[kMegatron].push_back(description.parameters()[i]);
    rest.traits.push_back(description.traits[i]);
  }
  return rest;
}

std::shared_ptr<const Source> with_carried_from_reference(const Model& model, std::shared_ptr<const Source> own) {
  const Description& description = model.description;
  const auto mapping = std::make_shared<Mapping>(*description.mapping);
  std::erase_if(mapping->pieces, [&](const Piece& piece) {
    return own->find(description.parameters()[piece.views[kMegatron].tensor].name).has_value();
  });
  const std::shared_ptr<const Source> files =
      model.reference && !model.reference->is_megatron ? model.reference->stored : nullptr;
  std::vector<std::string> names;
  for (const Piece& piece : mapping->pieces) {
    const TensorInfo& wanted = description.hf_tensors()[piece.views[kHf].tensor];
    const std::optional<size_t> found = files ? files->find(wanted.name) : std::nullopt;
    if (!found || files->tensor(*found).shape != wanted.shape || !is_plain_float(files->tensor(*found).dtype)) {
      fail(
          "{} lacks {} {}, as Megatron does not keep what it never computes with. Pass --hf-model with a folder that "
          "holds the original weights.",
          model.checkpoint.folder.string(), wanted.name, to_string(wanted.shape));
    }
    names.push_back(wanted.name);
  }
  log::info("taking what Megatron does not keep from {}: {}", model.reference->name, list_some(names, 1));
  return std::make_shared<JoinedSource>(
      description.parameters(), std::move(own),
      with_offsets(std::make_shared<MappedSource>(files, mapping, kMegatron), description, kMegatron));
}

}  // namespace mbridge
