#include "core/base/log.hpp"
#include "core/base/threads.hpp"
#include "core/bridge/comparison.hpp"
#include "core/bridge/conversion.hpp"
#include "core/bridge/quantised/quantise.hpp"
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

// A model that is only being quantised or decoded is not transposed into Megatron's layout and back.
std::shared_ptr<MappedSource> plain_tensors(const Model& model, const ConversionOptions& options) {
  const bool direct = model.parameters == model.parameters_as_stored && (model.decoded || !options.quantise.empty()) &&
                      quantised::has_transposed_weights(model.description);
  auto view = direct ? std::make_shared<MappedSource>(model.stored_values,
                                                      quantised::identity_mapping(model.description.hf_tensors()), 1)
                     : model.hf_view();
  choose_dtypes(model, *view, options);
  return view;
}

struct Exported {
  std::shared_ptr<const Source> tensors;
  std::string config;
  std::vector<SideFile> side_files;
  std::function<Json()> quantisation_report;
};

Exported exported(const Model& model, const ConversionOptions& options) {
  const std::shared_ptr<const Source> plain = plain_tensors(model, options);
  const std::string text = config_text(model, main_dtype(*plain));
  if (options.quantise.empty()) return {plain, text};
  const quantised::QuantisedModel result = quantised::quantise(model, plain, options);
  Json config = parse_json_object(text, model.origin);
  config.update(result.config_entries, /*merge_objects=*/true);
  return {result.tensors, dump_json(config), result.side_files,
          [tensors = result.tensors] { return tensors->errors().to_json(); }};
}

}  // namespace

Output plan_export(const Model& model, const ConversionOptions& options, const std::string& verb) {
  const std::optional<Model> unfused = quantised::unfused_for_format(model, options);
  const Exported result = exported(unfused ? *unfused : model, options);
  const std::shared_ptr<const Source>& view = result.tensors;
  HfShards shards = plan_hf_shards(*view, options.max_shard_bytes);

  Output output = plan_model_output(verb, model, view, options);
  output.images = std::move(shards.images);
  output.quantisation_report = result.quantisation_report;
  output.side_files = model.side_files;
  output.side_files.insert(output.side_files.end(), result.side_files.begin(), result.side_files.end());
  const auto lacks = [&](bool (*is_wanted)(const std::string& name)) {
    return !options.output.destination.empty() && std::ranges::none_of(model.side_files, is_wanted, &SideFile::name);
  };
  if (lacks(is_tokenizer_file)) log::info("the export has no tokenizer; --tokenizer attaches one");
  if (model.description.images &&
      lacks([](const std::string& name) { return name.ends_with("processor_config.json"); }))
    log::warning("the export has no image processor, so it can take only text; --hf-model names a model that has one");
  output.side_files.push_back(
      {kProvenanceFile, dump_json(make_provenance(verb, model.checkpoint, model.architecture, options.recorded))});
  if (shards.make_index)
    output.side_files.push_back({.name = kSafetensorsIndex, .make = shards.make_index, .made_size = shards.index_size});
  output.side_files.push_back({kConfigFile, result.config});
  output.check_result = [view, &options](const Path& folder) {
    require_same_tensors(*view, *open_hf_weights(folder).source, options.output);
  };
  return output;
}

}  // namespace mbridge
