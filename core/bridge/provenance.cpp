#include "core/bridge/provenance.hpp"

#include "core/base/module.hpp"
#include "core/bridge/reshaping.hpp"
#include "core/bridge/side_files.hpp"

namespace mbridge {
namespace {

constexpr int kFormatVersion = 1;
constexpr const char* kLayoutKey = "hf_layout";

DType read_dtype(const Json& name) {
  const auto dtype = name.is_string() ? find_dtype(&DTypeInfo::torch_name, name.get<std::string>()) : std::nullopt;
  if (!dtype || !is_plain_float(*dtype))
    fail("{} names the dtype {}, which no import records", kProvenanceFile, show(name));
  return *dtype;
}

}  // namespace

Json read_provenance(const Path& folder) {
  const Path path = folder / kProvenanceFile;
  if (!std::filesystem::exists(path)) return nullptr;
  Json provenance = parse_json_object(read_text(path), path.string());
  if (member(provenance, "format_version") != kFormatVersion) {
    fail("{} has format_version {}, and this mbridge reads {}. Use a newer one.", path.string(),
         show(member(provenance, "format_version")), kFormatVersion);
  }
  return provenance;
}

Json make_provenance(const std::string& command, const Checkpoint& source, const Architecture* architecture,
                     const Json& options) {
  Json from = {{"name", source.name}, {"format", source.format}};
  if (!source.commit.empty()) from["revision"] = source.commit;
  if (source.iteration) from["iteration"] = *source.iteration;
  // Where the chain of conversions began.
  if (const Json& earlier = member(source.provenance, "source"); earlier.is_object()) {
    from["origin"] = earlier.contains("origin") ? earlier["origin"] : earlier;
  }
  Json provenance = {{"format_version", kFormatVersion},
                     {"mbridge_version", version()},
                     {"command", command},
                     {"source", from},
                     {"options", options}};
  if (source.provenance.contains(kNewTokensKey)) provenance[kNewTokensKey] = source.provenance[kNewTokensKey];
  if (architecture != nullptr) {
    provenance["plugin"] = {{"name", architecture->plugin_name},
                            {"version", architecture->plugin_version},
                            {"model_type", architecture->model_type}};
  }
  return provenance;
}

HfLayout HfLayout::of_files(const Source& stored, Forms forms) {
  HfLayout layout{std::move(forms), main_dtype(stored), {}};
  for (const TensorInfo& tensor : stored.tensors()) {
    if (tensor.dtype != layout.dtype) layout.other_dtypes[tensor.name] = tensor.dtype;
  }
  return layout;
}

HfLayout HfLayout::from_provenance(const Json& provenance) {
  const Json& record = member(provenance, kLayoutKey);
  HfLayout layout;
  for (const auto& [form, present] : member(record, "forms").items()) layout.forms[form] = truthy(present);
  if (record.contains("dtype")) layout.dtype = read_dtype(record["dtype"]);
  for (const auto& [tensor, dtype] : member(record, "other_dtypes").items())
    layout.other_dtypes[tensor] = read_dtype(dtype);
  return layout;
}

void HfLayout::add_to(Json& provenance) const {
  if (forms.empty() && !dtype) return;
  Json& record = provenance[kLayoutKey] = {{"forms", forms}, {"other_dtypes", Json::object()}};
  if (dtype) record["dtype"] = name_of(*dtype);
  for (const auto& [tensor, other] : other_dtypes) record["other_dtypes"][tensor] = name_of(other);
}

std::optional<DType> HfLayout::dtype_of(const std::string& tensor) const {
  const auto other = other_dtypes.find(tensor);
  return other != other_dtypes.end() ? other->second : dtype;
}

}  // namespace mbridge
