#include "core/bridge/common_state.hpp"
#include "core/bridge/conversion.hpp"
#include "core/bridge/iteration_files.hpp"
#include "core/bridge/run_config.hpp"
#include "core/bridge/settings.hpp"
#include "core/formats/pickle_writer.hpp"
#include "core/formats/run_folder.hpp"
#include "core/formats/torch_archive.hpp"
#include "core/formats/torch_dist_reader.hpp"
#include "core/formats/torch_dist_writer.hpp"

namespace mbridge {
namespace {

// Some loaders refuse iteration 0, and others `release`.
constexpr int64_t kIteration = 1;

// What modules save when FP8 is off: Transformer Engine's an empty tensor, and Megatron's own None.
void add_extra_states(const KeyPlan& plan, torch_dist::Writer& writer) {
  const auto add = [&](const std::vector<std::string>& keys, const std::string& archive) {
    if (!keys.empty()) writer.add_object(keys, archive.size(), [archive] { return archive; });
  };
  const zip::Writer empty = tensor_archive(DType::u8, {0}, /*in_list=*/true);
  add(plan.engine_states, empty.head() + empty.tail());
  using pickle::Op;
  add(plan.other_states, plain_archive(pickle::Writer().op(Op::empty_list).op(Op::none).op(Op::append).finish()));
}

}  // namespace

void add_iteration(const KeyPlan& plan, const IterationFiles& files, const OutputOptions& options, Output& output) {
  const std::string folder = iteration_name(kIteration) + "/";
  torch_dist::Writer writer(*output.source, folder);
  add_extra_states(plan, writer);
  for (const KeyPlan::Chunk& chunk : plan.chunks) writer.add_chunk(chunk.key, chunk.box);
  std::string index;
  std::tie(output.images, index) = writer.finish();

  for (const SideFile& file : files.carried)
    output.side_files.push_back({folder + kCarriedFolder + "/" + file.name, file.content, file.copied_from});
  output.side_files.push_back({folder + kProvenanceFile, dump_json(files.provenance)});
  if (!files.run_config.empty()) output.side_files.push_back({folder + kRunConfigFile, files.run_config});
  output.side_files.push_back({folder + kCommonFile, common_state_archive(kIteration, files.arguments)});
  output.side_files.push_back({folder + torch_dist::kIndexFile, std::move(index)});
  output.side_files.push_back({folder + torch_dist::kMarkerFile, std::string(torch_dist::kMarker)});
  output.side_files.push_back({kTrackerFile, std::to_string(kIteration)});
  output.check_result = [keys = output.source, folder, &options](const Path& root) {
    require_same_tensors(*keys, torch_dist::Reader(root / folder), options);
  };
}

Output plan_import(const Model& model, const ConversionOptions& options) {
  const KeyPlan plan =
      plan_keys(model.description, stacks_layers(model.raw_settings) ? count_of(model.settings, "num_layers") : 0);
  const auto keys = std::make_shared<MappedSource>(model.parameters, plan.mapping, kStored);
  for (size_t key = 0; key < plan.flags.size(); ++key) {
    keys->set_dtype(key, (plan.flags[key] & MB_FLOAT32) != 0
                             ? DType::f32
                             : cast_dtype(keys->tensor(key).dtype, options.dtype, plan.flags[key]));
  }
  const DType dtype = main_dtype(*keys);
  // Without its pattern, Megatron-LM 0.19 takes a hybrid model for a transformer and renumbers its layers.
  IterationFiles files{.carried = model.side_files,
                       .provenance = make_provenance("import", model.checkpoint, model.architecture, options.recorded),
                       .run_config = write_run_config(model.raw_settings, dtype),
                       .arguments = {{"hybrid_layer_pattern", member(model.settings, "hybrid_layer_pattern")}}};
  files.carried.push_back({kConfigFile, config_text(model, model.hf_layout.dtype.value_or(dtype))});
  model.hf_layout.add_to(files.provenance);
  Output output = plan_model_output("import", model, keys, options);
  add_iteration(plan, files, options.output, output);
  return output;
}

}  // namespace mbridge
