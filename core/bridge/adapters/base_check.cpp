#include "core/bridge/adapters/base_check.hpp"

#include <strings.h>

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/comparison.hpp"
#include "core/bridge/megatron_names.hpp"
#include "core/formats/run_folder.hpp"
#include "core/io/hub/hub.hpp"

namespace mbridge {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse(const Adapter& adapter, const std::string& evidence) {
  fail("the adapter {} belongs to another base than {}: {}. Name its own base, or pass --other-base if this is meant.",
       adapter.checkpoint.name, adapter.base.checkpoint.name, evidence);
}

// Frequent tokens come early in a vocabulary, and training moves them most.
Json sample_of(const Source& source, size_t tensor, const Dims& shape) {
  std::vector<float> values;
  const int64_t each = std::min<int64_t>(shape[1], 16);
  for (const int64_t part : {512, 128, 32, 8}) {
    values.resize(values.size() + each);
    source.read(tensor, {{shape[0] / part, 0}, {1, each}}, as_strided(&*(values.end() - each), {each, 1}));
  }
  return values;
}

// Up to the rounding of a cast to 16 bits.
bool samples_agree(const Json& first, const Json& second) {
  return std::equal(first.begin(), first.end(), second.begin(), second.end(), [](const Json& a, const Json& b) {
    return !a.is_number() || !b.is_number() ||
           std::abs(a.get<double>() - b.get<double>()) <= std::abs(a.get<double>()) / 128 + 1e-7;
  });
}

// Of the embedding, without the rows that an adapter or a run has added.
Dims stored_shape(const Model& base, Dims shape) {
  shape[0] = base.stored_vocabulary.value_or(shape[0]);
  return shape;
}

// Null unless the folder holds a model with an embedding to compare.
Json sample_in_folder(const Path& folder, const Model& base) {
  const Mapping& mapping = *base.description.mapping;
  const auto piece = std::find_if(mapping.pieces.begin(), mapping.pieces.end(), [&](const Piece& each) {
    return mapping.tensors[kMegatron][each.views[kMegatron].tensor].name == kEmbedding;
  });
  const TensorInfo& embedding = mapping.tensors[kHf][piece->views[kHf].tensor];
  try {
    const Checkpoint named = open_checkpoint({.name = folder.string()});
    const std::optional<size_t> found =
        named.is_megatron ? find_embedding(*named.stored) : named.stored->find(embedding.name);
    if (!found) return nullptr;
    const TensorInfo& tensor = named.stored->tensor(*found);
    const Dims shape = stored_shape(base, embedding.shape);
    if (is_plain_float(tensor.dtype) && lies_within(Box::whole(shape), tensor.shape))
      return sample_of(*named.stored, *found, shape);
  } catch (const Error& error) {
    log::debug("{} says nothing of the adapter's base: {}", folder.string(), error.what());
  }
  return nullptr;
}

void check_named_base(const Adapter& adapter, const Model& base, const std::string& name, bool reads_weights) {
  std::error_code unreadable;
  if (fs::is_directory(name, unreadable)) {
    if (!reads_weights || lies_under(base.checkpoint.folder, name)) return;
    const Json sample = sample_in_folder(name, base);
    if (!sample.is_null() && !samples_agree(sample, base_sample(base)))
      refuse(adapter, fmt::format("it was trained on {}, whose weights differ", name));
    if (!sample.is_null()) return;
  } else if (hub::is_model_id(name) && !base.checkpoint.commit.empty()) {
    // Owners are not compared, as models are often mirrored.
    if (strcasecmp(split(name, '/').back().c_str(), split(base.checkpoint.name, '/').back().c_str()) == 0) return;
    refuse(adapter, fmt::format("it was trained on {}", name));
  }
  if (base.parameters && name != base.checkpoint.name)
    log::info("the adapter was trained on {}, which is not at hand to compare with {}", name, base.checkpoint.name);
}

void check_run_settings(const Adapter& adapter, const Model& base, const ModelOptions& options) {
  SavedSettings saved = adapter.checkpoint.saved;
  if (!saved.complete()) return;
  // An adapter is as good with the prediction layers as without.
  for (const char* key : {"mtp_num_layers", "mtp_use_repeated_layer", "mtp_hybrid_override_pattern"})
    saved.values[key] = member(base.raw_settings, key);
  for (const char* key : {"hybrid_layer_pattern", "hybrid_override_pattern"}) {
    if (member(saved.values, key).is_string()) saved.values[key] = split(saved.values[key].get<std::string>(), '/')[0];
  }
  saved.apply(options.settings);
  base.require_agreement(saved);
}

}  // namespace

Json base_sample(const Model& base) {
  const size_t embedding = base.parameters->find(kEmbedding).value();
  return sample_of(*base.parameters, embedding, stored_shape(base, base.parameters->tensor(embedding).shape));
}

void require_own_base(const Adapter& adapter, const Model& base, const std::vector<std::pair<size_t, size_t>>& copies,
                      const AdapterOptions& options) {
  if (options.other_base) return;
  check_run_settings(adapter, base, options.model);
  const Json& named_class = member(adapter.record, "base_class");
  const Json& classes = member(base.hf, "architectures");
  // transformers may load a model that has a tower as its text model alone.
  const std::string& own_class = base.architecture->hf_class;
  const std::string text_class = own_class.substr(0, own_class.rfind("For")) + "ForCausalLM";
  if (named_class.is_string() && named_class != own_class && named_class != text_class &&
      std::find(classes.begin(), classes.end(), named_class) == classes.end()) {
    refuse(adapter, fmt::format("it was trained on a {}, not a {}", named_class.get<std::string>(), own_class));
  }

  const Json& began = member(adapter.checkpoint.provenance, "base");
  if (base.checkpoint.iteration && member(began, "iteration").is_number() &&
      began["iteration"] != *base.checkpoint.iteration) {
    const Path named = began.value("name", "");
    if (fs::exists(named) && lies_under(base.checkpoint.folder, is_iteration(named) ? named / ".." : named))
      refuse(adapter, fmt::format("it belongs to iteration {} of that run", show(began["iteration"])));
  }

  const bool reads_weights = options.reads_base && base.parameters;
  const Json& recorded = member(adapter.checkpoint.provenance, kBaseSampleKey);
  const Json& name = member(adapter.record, "base");
  if (recorded.is_array()) {
    if (reads_weights && !samples_agree(recorded, base_sample(base)))
      refuse(adapter, "its weights differ from those that the adapter was imported with");
  } else if (truthy(name)) {
    check_named_base(adapter, base, name, reads_weights);
  }
  if (!reads_weights || copies.empty()) return;
  const Comparison result = compare_pairs(*adapter.base.parameters, *adapter.checkpoint.stored, copies,
                                          {.threads = options.threads, .in_second_dtype = true});
  if (!result.differences.empty())
    refuse(adapter, fmt::format("it holds a copy of its base's {}, which differs", result.differences[0].name));
}

}  // namespace mbridge
