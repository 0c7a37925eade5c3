#include "core/bridge/conversion.hpp"

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/comparison.hpp"
#include "core/bridge/config_dtype.hpp"
#include "core/bridge/offsets.hpp"
#include "core/bridge/quantised/encoded_source.hpp"
#include "core/formats/run_folder.hpp"
#include "core/io/crc.hpp"

namespace mbridge {
namespace {

void require_exact_offsets(const Model& model, bool may_round) {
  if (!model.stored_values) return;
  const std::vector<std::string> changed = changed_by_offsets(*model.stored_values, model.description);
  if (changed.empty()) return;
  const std::string problem =
      fmt::format("Megatron stores {} with an offset, and even float32 then rounds some values", list_some(changed, 2));
  if (!may_round) fail("{}. Pass --torch-dtype to accept a change in their last bits.", problem);
  log::warning("{}", problem);
}

}  // namespace

std::vector<Path> protected_paths(const Checkpoint& source) {
  if (!source.stored || !std::filesystem::is_directory(source.folder)) return {};  // a config, or weights in memory
  std::vector<Path> paths{source.folder};
  for (uint32_t file = 0; file < source.stored->files().count(); ++file) {
    if (std::filesystem::is_symlink(source.stored->files().path(file)))
      paths.push_back(source.stored->files().path(file));
  }
  const Path run = std::filesystem::canonical(source.folder).parent_path();
  if (source.is_megatron && std::filesystem::exists(run / kTrackerFile)) {
    for (const Iteration& iteration : list_iterations(run)) paths.push_back(iteration.folder);
  }
  return paths;
}

Output plan_model_output(const std::string& verb, const Model& model, std::shared_ptr<const Source> source,
                         const ConversionOptions& options) {
  if (!options.quantise.empty() && dynamic_cast<const quantised::EncodedSource*>(source.get()) == nullptr)
    throw UsageError("--quantize is for an output that is a whole Hugging Face model");
  Output output{.verb = verb, .source = std::move(source), .inputs = protected_paths(model.checkpoint)};
  if (model.was_read()) output.inputs.emplace_back(model.origin);
  for (const SideFile& file : model.side_files) output.inputs.push_back(file.copied_from);
  output.identity = fingerprint(read_text(model.architecture->plugin_file)) + show(model.description.forms);
  output.check_source = [&model, threads = options.output.threads, may_round = options.dtype.has_value()] {
    model.require_equal_copies(threads);
    require_exact_offsets(model, may_round);
  };
  return output;
}

void require_same_tensors(const Source& planned, const Source& written, const OutputOptions& options) {
  const Comparison result =
      compare_sources(planned, written, {options.threads, options.show_progress, /*in_second_dtype=*/true});
  std::vector<std::string> lines;
  for (const TensorDifference& difference : result.differences) lines.push_back(difference.describe());
  if (!lines.empty()) fail("the output does not hold what was to be written: {}", list_some(lines));
  log::info(
      "read back {} tensors, all as planned. This shows that the bytes arrived, not that the plugin's mapping is "
      "right.",
      result.tensors);
}

DType cast_dtype(DType natural, std::optional<DType> wanted, uint32_t parameter_flags) {
  if (!wanted || wanted == natural) return natural;
  return (parameter_flags & MB_NEVER_NARROW) != 0 ? DType::f32 : *wanted;
}

std::string config_text(const Model& model, DType dtype) {
  ModelConfig config = model;
  // A config that came with weights of this dtype stays as it is, whatever it says.
  if (model.hf_layout.dtype == dtype && model.origin == (model.checkpoint.hf_folder / kConfigFile).string())
    return config.text();
  if (!config.was_read()) config.hf.update({{"dtype", nullptr}, {"torch_dtype", nullptr}});
  for (const auto& place : dtype_places(config.hf)) config.hf[place] = name_of(dtype);
  return config.text();
}

}  // namespace mbridge
