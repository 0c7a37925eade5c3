#include <numeric>

#include "core/authoring/checks.hpp"
#include "core/base/text.hpp"
#include "core/bridge/adapters/projections.hpp"
#include "core/bridge/comparison.hpp"
#include "core/bridge/conversion.hpp"
#include "core/bridge/settings.hpp"
#include "core/formats/hf_weights.hpp"
#include "core/train/computed_source.hpp"

namespace mbridge::authoring {
namespace {

void write(const Output& output, const OutputOptions& options) {
  Team alone;
  write_output(output, options, alone);
}

Model open_folder(const Path& folder, const Registry& registry) {
  return open_model(open_checkpoint({.name = folder.string()}), {}, registry);
}

// Each tensor that the plugin declares, in BF16.
Model with_random_weights(const Subject& subject, const Path& folder) {
  const Description& description = subject.model.description;
  std::vector<uint64_t> seeds(description.hf_tensors().size());
  std::iota(seeds.begin(), seeds.end(), 0);
  for (const Description::Copy& copy : description.copies) seeds[copy.tensor] = seeds[copy.original];
  const auto tensors = std::make_shared<train::ComputedSource>();
  for (size_t i = 0; i < seeds.size(); ++i) {
    const TensorInfo& tensor = description.hf_tensors()[i];
    tensors->add_by_runs({tensor.name, tensor.shape, DType::bf16},
                         [seed = seeds[i]](int64_t first, int64_t count, float* out) {
                           for (int64_t k = 0; k < count; ++k) out[k] = noise(seed, first + k);
                         });
  }
  write({.verb = "draw",
         .source = tensors,
         .images = plan_hf_shards(*tensors, UINT64_MAX / 2).images,
         .side_files = {{kConfigFile, subject.model.text()}},
         .check_source = [] {}},
        {.destination = folder});
  return open_folder(folder, subject.registry);
}

size_t require_tensors_return(const Model& model, const Registry& registry, const Path& scratch) {
  const ConversionOptions to_megatron{.output = {.destination = scratch / "megatron"}};
  write(plan_import(model, to_megatron), to_megatron.output);
  const Model imported = open_folder(to_megatron.output.destination, registry);
  const ConversionOptions to_hf{.output = {.destination = scratch / "exported"}};
  write(plan_export(imported, to_hf), to_hf.output);

  const std::shared_ptr<const Source> returned = open_hf_weights(to_hf.output.destination).source;
  const Source& original = *model.stored_values;
  std::vector<std::pair<size_t, size_t>> pairs;
  for (const TensorInfo& tensor : model.description.hf_tensors()) {
    const size_t before = original.find(tensor.name).value();
    const std::optional<size_t> after = returned->find(tensor.name);
    if (!after || returned->tensor(*after).shape != tensor.shape) fail("{} does not return as it was", tensor.name);
    if (const DType dtype = returned->tensor(*after).dtype; dtype != original.tensor(before).dtype)
      fail("{} is {}, and returns as {}", tensor.name, name_of(original.tensor(before).dtype), name_of(dtype));
    pairs.emplace_back(before, *after);
  }
  if (returned->tensors().size() != pairs.size())
    fail("{} tensors went in, and {} return", pairs.size(), returned->tensors().size());
  std::vector<std::string> lines;
  for (const TensorDifference& each : compare_pairs(original, *returned, pairs, {kDefaultThreads}).differences)
    lines.push_back(each.describe());
  if (!lines.empty()) fail("{}", list_some(lines, 3));
  return pairs.size();
}

// The core's table cannot know a plugin's own settings, but they show in its shapes and its ops.
void require_same_model(const Description& before, const Description& after) {
  const auto [parameter, other] = std::ranges::mismatch(
      before.parameters(), after.parameters(),
      [](const TensorInfo& a, const TensorInfo& b) { return a.name == b.name && a.shape == b.shape; });
  if (parameter != before.parameters().end()) fail("{} changes", parameter->name);
  if (other != after.parameters().end()) fail("{} is added", other->name);
  const auto op = std::ranges::mismatch(*before.ops, *after.ops, [](const DescribedOp& a, const DescribedOp& b) {
                    return a.name == b.name && a.inputs == b.inputs && a.options == b.options;
                  }).in1;
  if (op != before.ops->end()) fail("the '{}' at '{}' changes", op->name, op->place);
}

// An import carries its config along, but the export of a run from Megatron has only the settings to go by.
void require_config_returns(const Model& model) {
  const Architecture& architecture = *model.architecture;
  try {
    std::vector<std::string> problems;
    const Json hf = architecture.translate(model.settings, kHf, problems);
    ModelConfig returned = model;
    returned.settings =
        normalised(architecture.translate(hf, kMegatron, problems, form_chooser({}, nullptr, model.forms)));
    for (const SettingDifference& each : differences(model.settings, returned.settings))
      problems.push_back(fmt::format("{} is {}, and returns as {}", each.key, show(each.first), show(each.second)));
    if (!problems.empty()) fail("{}", list_some(problems));
    require_same_model(model.description, describe_with(returned, model.description.forms));
  } catch (const Error& error) {
    fail("the config does not survive translation to Megatron's settings and back: {}", error.what());
  }
}

}  // namespace

Finding check_abi(const Path& library) {
  const LoadedPlugin loaded(library);
  std::vector<std::string> types;
  for (const Architecture& architecture : loaded.plugin().architectures) {
    if (std::count(types.begin(), types.end(), architecture.model_type) > 0)
      fail("it registers {} twice", architecture.model_type);
    types.push_back(architecture.model_type);
  }
  return {Status::passed, fmt::format("{} {} loads under ABI {}, and registers {}", loaded.plugin().name,
                                      loaded.plugin().version, MB_ABI_MAJOR, list_some(types))};
}

Finding check_coverage(const Subject& subject) {
  const Description& description = subject.model.description;
  for (const auto& [form, is_used] : description.forms) {
    Forms other = description.forms;
    other[form] = !is_used;
    try {
      describe_with(subject.model, other);
    } catch (const Error& error) {
      fail("{} the form {}, {}", is_used ? "without" : "with", form, error.what());
    }
  }
  return {Status::passed, fmt::format("each element of {} tensors and {} parameters is mapped once; {}",
                                      description.hf_tensors().size(), description.parameters().size(),
                                      subject.has_weights() ? "the files hold just those tensors"
                                                            : "there are no weights to compare their names with")};
}

Finding check_round_trip(const Subject& subject, const Path& scratch) {
  require_config_returns(subject.model);
  if (const std::optional<Finding> skipped = subject.why_not_drawn(); skipped && !subject.has_weights())
    return *skipped;
  const Model model = subject.has_weights() ? subject.model : with_random_weights(subject, scratch / "random");
  const size_t count = require_tensors_return(model, subject.registry, scratch);
  const char* kind = !subject.has_weights() ? "random" : model.decoded ? "decoded" : "stored";
  return {Status::passed,
          fmt::format("{} {} tensors return bit for bit, and so do the config's settings", count, kind)};
}

}  // namespace mbridge::authoring
