#include "core/train/adapter_targets.hpp"

#include <fnmatch.h>

#include <cmath>

#include "core/base/text.hpp"
#include "core/bridge/adapters/megatron_layout.hpp"
#include "core/bridge/adapters/merge_kernel.hpp"
#include "core/bridge/megatron_names.hpp"
#include "core/train/freezing.hpp"
#include "core/train/random_weights.hpp"

namespace mbridge::train {
namespace {

using graph::Parameter;
using Sections = std::pair<size_t, size_t>;  // the first, and how many
using Target = Architecture::LoraTarget;

constexpr std::string_view kAllLinear = "all-linear";

// A Megatron name gives one pair of factors to the whole matrix, and a Hugging Face name one to its projection.
std::set<Sections> sections_named(const std::string& name, const std::string& module, const Parameter& parameter,
                                  const Target& target) {
  const size_t count = parameter.sections.size();
  if (fnmatch(name.c_str(), module.c_str(), 0) == 0 || module.ends_with("." + name)) return {{0, count}};
  std::set<Sections> found;
  const std::vector<std::string>& modules = target.hf_modules;
  for (size_t i = 0, end = 0; i < modules.size(); i = end) {
    while (end < modules.size() && modules[end] == modules[i]) ++end;
    if (name == kAllLinear ? target.megatron_module == kRouter : name != modules[i]) continue;
    found.insert(modules.size() == count ? Sections{i, end - i} : Sections{0, count});
  }
  return found;
}

[[noreturn]] void refuse_name(const std::string& name, const Architecture& architecture, bool has_parts) {
  std::vector<std::string> known{std::string(kAllLinear)};
  for (const Target& target : architecture.lora_targets) {
    if (!in_tower(target.megatron_module)) known.push_back(target.megatron_module);
    std::ranges::unique_copy(target.hf_modules, std::back_inserter(known));
  }
  throw UsageError(
      fmt::format("peft.target_modules has '{}', which matches no {}layer of this {} model. Its plugin knows: {}", name,
                  has_parts ? "unfrozen " : "", architecture.model_type, list_some(known, known.size())));
}

// DoRA's magnitudes start as the norms of their rows.
void add_row_norms(ComputedSource& source, const Parameter& magnitude, const Parameter& matrix, size_t first_section,
                   const std::shared_ptr<const Source>& base) {
  std::vector<int64_t> stored_rows;
  for (const graph::RowRun& run : row_runs(matrix)) {
    for (int64_t i = 0; run.section >= first_section && i < run.rows; ++i) stored_rows.push_back(run.stored_row + i);
  }
  const auto fill = [matrix, stored_rows, base, rows = magnitude.rows()](int64_t first, int64_t count, float* out) {
    std::vector<float> row(matrix.columns());
    for (int64_t i = first; i < first + count; ++i) {
      Box box{{stored_rows[i % rows], 0}, {1, matrix.columns()}};
      if (matrix.has_experts) box = {box.offset.with_leading(i / rows), box.size.with_leading(1)};
      base->read(base->find(matrix.name).value(), box, as_strided(row.data(), dense_strides(box.size)));
      *out++ = static_cast<float>(std::sqrt(sum_of_squares(row.data(), matrix.columns())));
    }
  };
  source.add_by_runs({magnitude.name, magnitude.shape, DType::f32}, fill);
}

}  // namespace

std::shared_ptr<const Source> add_new_adapter(graph::Graph& graph, const Model& base, const Recipe& recipe) {
  const Recipe::Peft& peft = recipe.peft;
  const bool is_dora = peft.type == "dora";
  std::set<std::string> unmatched(peft.target_modules.begin(), peft.target_modules.end());
  const auto values = std::make_shared<ComputedSource>();
  for (size_t i = 0, count = graph.parameters.size(); i < count; ++i) {
    const Parameter matrix = graph.parameters[i];
    const Target* target = lora_target_of(*base.architecture, module_of(matrix.name));
    if (matrix.role != graph::Role::matrix || target == nullptr || is_frozen(graph.part_of(matrix), recipe.model))
      continue;
    std::set<Sections> wanted;
    if (peft.target_modules.empty() && target->megatron_module != kRouter) wanted = {{0, matrix.sections.size()}};
    for (const std::string& name : peft.target_modules) {
      std::set<Sections> found =
          sections_named(name, full_name(base.description, module_of(matrix.name)), matrix, *target);
      if (!found.empty()) unmatched.erase(name);
      wanted.merge(found);
    }
    size_t covered = 0, end = 0;
    for (const auto& [first, sections] : wanted) {
      if (first < end)
        throw UsageError(fmt::format("peft.target_modules names both {} and a part of it", module_of(matrix.name)));
      end = first + sections;
      covered += sections;
      graph.add_adapter(i, {first, sections, peft.dim, peft.alpha / static_cast<double>(peft.dim)}, is_dora);
      const graph::LowRank& added = graph.parameters[i].adapters.back();
      for (const size_t factor : {added.left, added.right})
        add_random_factor(*values, graph.parameters[factor], recipe.train.seed);
      if (is_dora) add_row_norms(*values, graph.parameters[*added.magnitude], matrix, first, base.parameters);
    }
    if (is_dora && matrix.has_experts && covered > 0 && covered < matrix.sections.size())
      throw UsageError(
          fmt::format("DoRA on experts must adapt all projections of {}, or none", module_of(matrix.name)));
  }
  if (!unmatched.empty()) refuse_name(*unmatched.begin(), *base.architecture, graph.images.has_value());
  if (values->tensors().empty())
    fail("the plugin {} has no LoRA targets in this model", base.architecture->plugin_name);
  return values;
}

}  // namespace mbridge::train
