#include "core/authoring/subject.hpp"

#include "core/base/text.hpp"
#include "core/bridge/adapters/projections.hpp"
#include "core/bridge/classifier.hpp"
#include "core/formats/hf_weights.hpp"
#include "core/graph/device/ops.hpp"

namespace mbridge::authoring {
namespace {

// The checks hold about ten copies of the weights in fp32, and run the model eight times for each parameter.
constexpr int64_t kMostElements = 64'000'000;

// Otherwise an installed plugin would be checked in its place.
void require_handled(const Registry::Plugin& plugin, const Path& config) {
  const Json type = member(parse_json_object(read_text(config), config.string()), "model_type");
  std::vector<std::string> types;
  for (const Architecture& architecture : plugin.architectures) {
    if (type == architecture.model_type) return;
    types.push_back(architecture.model_type);
  }
  fail("{} has the model_type {}, and this plugin handles {}", config.string(), show(type), list_some(types));
}

}  // namespace

LoadedPlugin::LoadedPlugin(const Path& library) : registry({library.string()}) {
  if (std::filesystem::is_directory(library)) fail("{} is a folder. Name the library itself.", library.string());
  for (const Registry::Problem& problem : registry.problems()) {
    if (problem.file == library.string()) fail("{}: {}", problem.file, problem.message);
  }
}

Subject::Subject(const CheckRequest& request) : LoadedPlugin(request.library) {
  require_handled(plugin(), request.hf_model / kConfigFile);
  if (open_hf_weights(request.hf_model).source) {
    model = open_model(open_checkpoint({.name = request.hf_model.string()}), {.drop_mtp = request.drop_mtp}, registry);
  } else {
    static_cast<ModelConfig&>(model) = ModelConfig::read(request.hf_model / kConfigFile, registry);
    model.forget_quantisation();
    if (request.drop_mtp) model.drop_mtp();
    model.description = describe_with(model, {});
  }
  require_language_model(model, "plugins check");
}

int64_t Subject::elements() const {
  int64_t count = 0;
  for (const TensorInfo& parameter : model.description.parameters()) count += element_count(parameter.shape);
  return count;
}

std::optional<Finding> Subject::why_not_drawn() const {
  if (elements() <= kMostElements) return std::nullopt;
  return Finding{Status::skipped, fmt::format("the model has {} million weights, and at most {} million are drawn at "
                                              "random. Check a config with smaller sizes too.",
                                              elements() / 1'000'000, kMostElements / 1'000'000)};
}

std::optional<Finding> Subject::why_not_run() const {
  const std::vector<DescribedOp>& ops = *model.description.ops;
  if (std::none_of(ops.begin(), ops.end(), [](const DescribedOp& op) { return op.name == "predict"; }))
    return Finding{Status::skipped, "the plugin is conversion-only: it never calls predict"};
  return why_not_drawn();
}

float noise(uint64_t seed, int64_t element) { return 2 * ops::rounding_noise(seed, false, element) - 1; }

}  // namespace mbridge::authoring
