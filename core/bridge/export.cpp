#include "core/base/log.hpp"
#include "core/base/threads.hpp"
#include "core/bridge/comparison.hpp"
#include "core/bridge/conversion.hpp"
#include "core/formats/hf_weights.hpp"

namespace mbridge {
namespace {

// A tensor that an import widened returns to its dtype if that is exact, which takes reading it.
void choose_dtypes(const Model& model, MappedSource& view, const ConversionOptions& options) {
  std::vector<uint32_t> flags(view.tensors().size());
  for (const Piece& piece : model.description.mapping->pieces)
    flags[piece.views[kHf].tensor] |= model.description.traits[piece.views[kMegatron].tensor].flags;
  std::vector<DType> dtypes(flags.size());
  parallel_for(flags.size(), options.output.threads, [&](size_t i, int /*worker*/) {
    const TensorInfo& tensor = view.tensor(i);
    const bool protected_from_cast = (flags[i] & MB_NEVER_NARROW) != 0;
    const DType original = model.hf_layout.dtype_of(tensor.name).value_or(tensor.dtype);
    const bool widened =
        tensor.dtype == DType::f32 && original != DType::f32 && (!options.dtype || protected_from_cast);
    const bool returns = widened && (options.output.dry_run || fits_exactly(view, i, original));
    dtypes[i] = cast_dtype(returns || tensor.bytes() == 0 ? original : tensor.dtype, options.dtype, flags[i]);
  });
  for (size_t i = 0; i < dtypes.size(); ++i) view.set_dtype(i, dtypes[i]);
}

}  // namespace

Output plan_export(const Model& model, const ConversionOptions& options) {
  const std::shared_ptr<MappedSource> view = model.hf_view();
  choose_dtypes(model, *view, options);
  HfShards shards = plan_hf_shards(*view, options.max_shard_bytes);

  Output output = plan_model_output("export", model, view, options);
  output.images = std::move(shards.images);
  output.side_files = model.side_files;
  if (std::none_of(model.side_files.begin(), model.side_files.end(),
                   [](const SideFile& file) { return is_tokenizer_file(file.name); })) {
    log::info("the export has no tokenizer; --tokenizer attaches one");
  }
  output.side_files.push_back(
      {kProvenanceFile, dump_json(make_provenance("export", model.checkpoint, model.architecture, options.recorded))});
  if (!shards.index.empty()) output.side_files.push_back({kSafetensorsIndex, std::move(shards.index)});
  output.side_files.push_back({kConfigFile, config_text(model, main_dtype(*view))});
  output.check_result = [view, &options](const Path& folder) {
    require_same_tensors(*view, *open_hf_weights(folder).source, options.output);
  };
  return output;
}

}  // namespace mbridge
