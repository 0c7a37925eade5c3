#include "core/bridge/adapters/projections.hpp"

#include <numeric>

#include "core/base/text.hpp"
#include "core/bridge/adapters/adapter.hpp"
#include "core/bridge/megatron_names.hpp"

namespace mbridge {

Projections::Projections(Description description) : description_(std::move(description)) {
  for (const Piece& piece : description_.mapping->pieces) add_bands(piece);
  std::sort(bands_.begin(), bands_.end(), [](const Band& a, const Band& b) {
    return std::tie(a.tensor, a.expert, a.row) < std::tie(b.tensor, b.expert, b.row);
  });
  by_name_.resize(description_.hf_tensors().size());
  std::iota(by_name_.begin(), by_name_.end(), 0);
  std::sort(by_name_.begin(), by_name_.end(), [&](uint32_t a, uint32_t b) { return tensor(a).name < tensor(b).name; });
}

void Projections::add_bands(const Piece& piece) {
  const View& hf = piece.views[kHf];
  const View& ours = piece.views[kMegatron];
  const std::optional<Matrix> matrix = matrix_of(description_, ours.tensor);
  const int rank = piece.size.rank();
  const int hf_rank = hf.origin.rank();
  if (!matrix || rank < 2 || hf_rank > ours.origin.rank()) return;
  const auto along = [&](int axis) {
    return static_cast<int>(std::find(ours.axis.begin(), ours.axis.begin() + rank, axis) - ours.axis.begin());
  };
  const int row_axis = matrix->has_experts ? 1 : 0;
  const int row = along(row_axis);
  const int column = along(row_axis + 1);
  if (row == rank || column == rank || ours.step[row] != 1 || piece.size[column] != matrix->columns ||
      tensor(hf.tensor).shape[hf.axis[column]] != matrix->columns) {
    return;
  }
  const int64_t first_expert = matrix->has_experts ? ours.origin[0] : 0;
  if (hf_rank == 3 && (hf.origin[0] != first_expert || hf.axis[row] == 0 || hf.axis[column] == 0)) return;
  for (int64_t e = 0; e < (rank == 3 ? piece.size[along(0)] : 1); ++e) {
    bands_.push_back({hf.tensor, ours.tensor, static_cast<int32_t>(first_expert + e),
                      static_cast<int32_t>(ours.origin[row_axis]), static_cast<int32_t>(piece.size[row]),
                      static_cast<int32_t>(hf.origin[hf.axis[row]]), hf.step[row], hf.axis[row] == hf_rank - 1});
  }
}

std::optional<size_t> Projections::find(std::string_view name) const {
  const auto found =
      std::partition_point(by_name_.begin(), by_name_.end(), [&](uint32_t each) { return tensor(each).name < name; });
  return found != by_name_.end() && tensor(*found).name == name ? std::optional<size_t>(*found) : std::nullopt;
}

std::vector<size_t> Projections::tensors_under(const std::string& module) const {
  const std::string prefix = module + ".";
  const auto first =
      std::partition_point(by_name_.begin(), by_name_.end(), [&](uint32_t each) { return tensor(each).name < prefix; });
  std::vector<size_t> tensors(first, std::partition_point(first, by_name_.end(), [&](uint32_t each) {
                                return tensor(each).name.starts_with(prefix);
                              }));
  std::sort(tensors.begin(), tensors.end());
  return tensors;
}

int64_t Projections::outputs(const Band& band) const {
  const Dims& shape = tensor(band.tensor).shape;
  return shape[shape.rank() - (band.transposed ? 1 : 2)];
}

std::vector<Band> Projections::of_tensor(size_t index) const {
  std::vector<Band> bands;
  int64_t rows = 0;
  auto band = std::partition_point(bands_.begin(), bands_.end(), [&](const Band& each) { return each.tensor < index; });
  for (; band != bands_.end() && band->tensor == index; ++band) {
    if (!bands.empty() && band->parameter != bands[0].parameter) return {};
    rows += bands.emplace_back(*band).rows;
  }
  const Dims& shape = tensor(index).shape;
  if (bands.empty() || rows != outputs(bands[0]) * (shape.rank() == 3 ? shape[0] : 1)) return {};
  return bands;
}

std::vector<Band> Projections::of_parameter(size_t parameter) const {
  std::vector<Band> bands;
  std::copy_if(bands_.begin(), bands_.end(), std::back_inserter(bands),
               [&](const Band& band) { return band.parameter == parameter; });
  std::sort(bands.begin(), bands.end(),
            [](const Band& a, const Band& b) { return std::tie(a.expert, a.row) < std::tie(b.expert, b.row); });
  return bands;
}

Description describe_with(const ModelConfig& config, const Forms& forms) {
  return config.architecture->describe(config.settings, form_chooser({}, nullptr, forms));
}

Projections fit_forms(const ModelConfig& config, Description start,
                      const std::function<size_t(const Projections&)>& misfits) {
  Projections best(std::move(start));
  size_t least = misfits(best);
  // Two forms may have to change before a name fits, such as a prefix and the layout of experts.
  for (const bool in_pairs : {false, true}) {
    const Forms known = best.description().forms;
    for (auto first = known.begin(); first != known.end(); ++first) {
      for (auto second = first; least > 0 && second != known.end(); ++second) {
        if (in_pairs == (first == second)) continue;
        Forms forms = best.description().forms;
        for (const std::string& form : std::set{first->first, second->first}) forms[form] = !forms[form];
        Projections other(describe_with(config, forms));
        if (const size_t count = misfits(other); count < least) {
          least = count;
          best = std::move(other);
        }
      }
    }
  }
  return best;
}

std::string module_of(std::string_view tensor) { return std::string(tensor.substr(0, tensor.rfind('.'))); }

std::string leaf_of(std::string_view name) { return std::string(name.substr(name.rfind('.') + 1)); }

const Architecture::LoraTarget* lora_target_of(const Architecture& architecture, const std::string& module) {
  const std::string name = std::string(in_tower(module) ? kTower : "") + leaf_of(module);
  const auto found = std::ranges::find(architecture.lora_targets, name, &Architecture::LoraTarget::megatron_module);
  return found == architecture.lora_targets.end() ? nullptr : &*found;
}

Description as_loaded(const Model& model) {
  Forms forms = model.description.forms;
  const bool turned = forms.contains(kTransposedExperts) && std::exchange(forms[kTransposedExperts], false);
  return turned ? describe_with(model, forms) : model.description;
}

std::string family_of(std::string_view name) {
  std::string family;
  for (const std::string& part : split(name, '.'))
    family += (family.empty() ? "" : ".") + (parse_integer(part) ? "*" : part);
  return family;
}

}  // namespace mbridge
