#include "core/bridge/inspection.hpp"

#include "core/bridge/adapters/jobs.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/settings.hpp"
#include "core/formats/torch_dist_reader.hpp"

namespace mbridge {
namespace {

void add_sizes(const Source& stored, bool list_tensors, Json& report) {
  uint64_t bytes = 0;
  int64_t elements = 0;
  std::map<std::string_view, uint64_t> bytes_by_dtype;
  for (const TensorInfo& tensor : stored.tensors()) {
    bytes += tensor.bytes();
    elements += element_count(tensor.shape);
    bytes_by_dtype[name_of(tensor.dtype)] += tensor.bytes();
    if (list_tensors) {
      report["tensor_list"].push_back({{"name", tensor.name},
                                       {"dtype", name_of(tensor.dtype)},
                                       {"shape", std::vector(tensor.shape.begin(), tensor.shape.end())}});
    }
  }
  report.update(
      {{"tensors", stored.tensors().size()}, {"parameters", elements}, {"bytes", bytes}, {"dtypes", bytes_by_dtype}});
}

void add_saved_layout(const Checkpoint& checkpoint, Json& report) {
  constexpr std::array<std::pair<const char*, const char*>, 5> kSizes{{{"tp", "tensor_model_parallel_size"},
                                                                       {"pp", "pipeline_model_parallel_size"},
                                                                       {"vpp", "virtual_pipeline_model_parallel_size"},
                                                                       {"ep", "expert_model_parallel_size"},
                                                                       {"etp", "expert_tensor_parallel_size"}}};
  for (const auto& [name, key] : kSizes) {
    if (const Json& size = member(checkpoint.saved.values, key); size.is_number()) report["saved_layout"][name] = size;
  }
  if (checkpoint.iteration) report["iteration"] = *checkpoint.iteration;
  if (const auto* reader = dynamic_cast<const torch_dist::Reader*>(checkpoint.stored.get()))
    report["optimizer_bytes"] = reader->optimizer_bytes();
}

void add_model(const Model& model, Json& report) {
  report["model_type"] = model.architecture->model_type;
  report["architecture"] =
      label_count(model.settings) > 0 ? classifier_class(*model.architecture) : model.architecture->hf_class;
  report["plugin"] = model.architecture->plugin_name;
  if (model.decoded) report["quantised_weights"] = model.decoded->weights_by_scheme();
  // Without padding, replicas and copies.
  int64_t elements = 0;
  for (const TensorInfo& parameter : model.description.parameters()) elements += element_count(parameter.shape);
  report["parameters"] = elements;
  Json& sizes = report["sizes"] = {{"vocab_size", model.settings["vocab_size"]}};
  for (const char* key : {"num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "num_moe_experts",
                          "mtp_num_layers", "num_labels"}) {
    if (matters(model.settings, key) && truthy(model.settings[key])) sizes[key] = model.settings[key];
  }
}

}  // namespace

Json inspect(const Checkpoint& checkpoint, const ModelOptions& options, const Registry& registry, bool list_tensors) {
  Json report = {{"path", checkpoint.commit.empty() ? checkpoint.folder.string() : checkpoint.name},
                 {"format", checkpoint.format},
                 {"provenance", checkpoint.provenance}};
  if (!checkpoint.commit.empty()) report["revision"] = checkpoint.commit;
  add_sizes(*checkpoint.stored, list_tensors, report);
  if (checkpoint.is_megatron) add_saved_layout(checkpoint, report);
  try {
    if (is_adapter(checkpoint)) {
      report["adapter"] = summarise_adapter(checkpoint);
    } else {
      add_model(open_model(checkpoint, options, registry), report);
    }
  } catch (const UsageError&) {
    throw;
  } catch (const Error& error) {
    report["problem"] = error.what();
  }
  return report;
}

}  // namespace mbridge
