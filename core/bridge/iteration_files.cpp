#include "core/bridge/iteration_files.hpp"

#include "core/bridge/common_state.hpp"
#include "core/bridge/conversion.hpp"
#include "core/bridge/run_config.hpp"
#include "core/bridge/settings.hpp"
#include "core/formats/pickle_writer.hpp"
#include "core/formats/run_folder.hpp"
#include "core/formats/torch_archive.hpp"
#include "core/formats/torch_dist_reader.hpp"

namespace mbridge {

KeyPlan plan_model_keys(const ModelConfig& config, const Description& description, bool swift_tower) {
  return plan_keys(description, stacks_layers(config.raw_settings) ? count_of(config.settings, "num_layers") : 0,
                   swift_tower);
}

DType key_dtype(DType natural, std::optional<DType> wanted, uint32_t flags) {
  return (flags & MB_FLOAT32) != 0 ? DType::f32 : cast_dtype(natural, wanted, flags);
}

IterationFiles model_iteration_files(const Model& model, DType dtype, const HfLayout& layout, Json provenance) {
  // Without its pattern, Megatron-LM 0.19 takes a hybrid model for a transformer and renumbers its layers.
  IterationFiles files{.carried = model.side_files,
                       .provenance = std::move(provenance),
                       .run_config = write_run_config(model.raw_settings, dtype),
                       .arguments = {{"hybrid_layer_pattern", member(model.settings, "hybrid_layer_pattern")}}};
  files.carried.push_back({kConfigFile, config_text(model, layout.dtype.value_or(dtype))});
  layout.add_to(files.provenance);
  return files;
}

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

std::vector<SideFile> side_files_of(const IterationFiles& files, const std::string& folder, int64_t iteration,
                                    const torch_dist::Index& index) {
  std::vector<SideFile> all = files.carried;
  for (SideFile& file : all) file.name = folder + kCarriedFolder + "/" + file.name;
  all.push_back({folder + kProvenanceFile, dump_json(files.provenance)});
  if (!files.run_config.empty()) all.push_back({folder + kRunConfigFile, files.run_config});
  all.push_back({folder + kCommonFile, common_state_archive(iteration, files.arguments)});
  all.push_back({folder + torch_dist::kIndexFile, torch_dist::write_index(index)});
  all.push_back({folder + torch_dist::kMarkerFile, std::string(torch_dist::kMarker)});
  return all;
}

void add_iteration(const KeyPlan& plan, const IterationFiles& files, const OutputOptions& options, Output& output) {
  constexpr int64_t kIteration = 1;  // some loaders refuse iteration 0, and others `release`
  const std::string folder = iteration_name(kIteration) + "/";
  torch_dist::Writer writer(*output.source, folder);
  add_extra_states(plan, writer);
  for (const KeyPlan::Chunk& chunk : plan.chunks) writer.add_chunk(chunk.key, chunk.box);
  torch_dist::Index index;
  std::tie(output.images, index) = writer.finish();
  output.side_files = side_files_of(files, folder, kIteration, index);
  output.side_files.push_back({kTrackerFile, std::to_string(kIteration)});
  output.check_result = [keys = output.source, folder, &options](const Path& root) {
    require_same_tensors(*keys, torch_dist::Reader(root / folder), options);
  };
}

}  // namespace mbridge
