#include "core/bridge/quantised/input_formats.hpp"

#include "core/bridge/side_files.hpp"

namespace mbridge::quantised {
namespace {

using Encodings = std::vector<Encoding>;

constexpr BlockScheme kPerTensorFp8{};
constexpr BlockScheme kPerRowFp8{Element::e4m3, 1};

[[noreturn]] void refuse(const std::string& key, const Json& value) { fail("{} is {}", key, show(value)); }

void require_one_of(const Json& object, const std::string& key, std::initializer_list<Json> allowed) {
  const Json& value = member(object, key);
  if (std::find(allowed.begin(), allowed.end(), value) == allowed.end()) refuse(key, value);
}

int32_t block_length(const std::string& key, const Json& value) {
  if (!value.is_number_integer() || value < 1 || value > kLongestBlock) refuse(key, value);
  return value;
}

void read_block(const Json& object, const std::string& key, BlockScheme& scheme) {
  const Json& sizes = member(object, key);
  if (!sizes.is_array() || sizes.size() != 2) refuse(key, sizes);
  scheme.rows = block_length(key, sizes[0]);
  scheme.columns = block_length(key, sizes[1]);
}

Encodings fp8_encodings(const Json& config) {
  require_one_of(config, "fmt", {nullptr, "e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2"});
  require_one_of(config, "scale_fmt", {nullptr, "float", "ue8m0"});
  std::vector<BlockScheme> schemes{kPerTensorFp8, kPerRowFp8};
  const bool microscaled = config["quant_method"] == "mxfp8";
  if (microscaled) {
    schemes = {kMxfp8};
  } else if (!member(config, "weight_block_size").is_null()) {
    schemes.resize(1);
    read_block(config, "weight_block_size", schemes[0]);
  }
  Encodings encodings;
  for (BlockScheme scheme : schemes) {
    scheme.power_of_two |= member(config, "scale_fmt") == "ue8m0";
    encodings.push_back(as_transformers(scheme));
    encodings.push_back(as_compressed_tensors(scheme));
  }
  return encodings;
}

BlockScheme compressed_scheme(const Json& weights) {
  require_one_of(weights, "symmetric", {nullptr, true});
  require_one_of(weights, "actorder", {nullptr, false, "weight", "static"});
  require_one_of(weights, "type", {"int", "float"});
  const bool integer = weights["type"] == "int";
  require_one_of(weights, "num_bits", {4, integer ? 4 : 8});
  BlockScheme scheme{integer ? Element::int4 : weights["num_bits"] == 4 ? Element::e2m1 : Element::e4m3};

  require_one_of(weights, "strategy", {"tensor", "channel", "group", "tensor_group", "block"});
  const std::string strategy = weights["strategy"];
  if (strategy != "tensor") scheme.rows = 1;
  if (strategy == "block") read_block(weights, "block_structure", scheme);
  if (strategy.ends_with("group")) scheme.columns = block_length("group_size", member(weights, "group_size"));
  if (strategy == "tensor_group") scheme.outer = OuterScale::divides;
  scheme.power_of_two = !integer && strategy == "group" && scheme.columns == 32;
  return scheme;
}

Encodings compressed_encodings(const Json& config) {
  // Rotated weights mean nothing without the rotations, and sparse ones are stored in other forms.
  if (truthy(member(config, "transform_config"))) refuse("transform_config", "set");
  require_one_of(member(config, "sparsity_config"), "format", {nullptr, "dense"});
  Encodings encodings;
  const auto require_known_format = [](const Json& object) {
    require_one_of(object, "format",
                   {nullptr, "dense", "mixed-precision", "naive-quantized", "float-quantized", "pack-quantized",
                    "mxfp8-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"});
  };
  require_known_format(config);
  for (const Json& group : member(config, "config_groups")) {
    if (!group.is_object()) refuse("a member of config_groups", group);
    require_known_format(group);
    if (truthy(member(group, "weights")))
      encodings.push_back(as_compressed_tensors(compressed_scheme(group["weights"])));
  }
  return encodings;
}

Encodings modelopt_encodings(const Json& outer) {
  const Json& config = outer.contains("quantization") ? outer["quantization"] : outer;
  require_one_of(config, "quant_algo",
                 {nullptr, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"});
  // A model may mix these, and their tensors tell them apart.
  BlockScheme nvfp4 = kNvfp4;
  nvfp4.outer = OuterScale::multiplies;
  return {as_compressed_tensors(kPerTensorFp8), as_compressed_tensors(kPerRowFp8), as_compressed_tensors(kMxfp8),
          Encoding{nvfp4, "", "_scale", "_scale_2"}};
}

Encodings encodings_of(const std::string& method, const Json& config) {
  if (method == "fp8" || method == "mxfp8" || method == "fbgemm_fp8") return fp8_encodings(config);
  if (method == "mxfp4") return {kMxfp4Blocks};
  if (method == "compressed-tensors") return compressed_encodings(config);
  if (method.starts_with("modelopt")) return modelopt_encodings(config);
  refuse("quant_method", member(config, "quant_method"));
}

}  // namespace

Encoding as_transformers(const BlockScheme& scheme) { return {scheme, "", "_scale_inv"}; }

Encoding as_compressed_tensors(const BlockScheme& scheme) {
  return {scheme, scheme.bits() == 4 ? "_packed" : "", "_scale", "_global_scale"};
}

Declaration read_declaration(const Path& folder) {
  Declaration declared{.origin = (folder / kConfigFile).string()};
  Json config = member(parse_json_object(read_text(declared.origin), declared.origin), kConfigKey);
  const Json& method = member(config, "quant_method");
  declared.method = method.is_string() ? method.get<std::string>() : "";
  if (declared.method.empty() && std::filesystem::exists(folder / kModelOptFile)) {
    declared = {"modelopt", (folder / kModelOptFile).string()};
    config = parse_json_object(read_text(declared.origin), declared.origin);
  } else if (!truthy(config)) {
    return {};
  }
  try {
    declared.encodings = encodings_of(declared.method, config);
  } catch (const Error& error) {
    fail(
        "{} has a {} that mbridge cannot decode: {}. It reads FP8, MXFP8, MXFP4, NVFP4 and symmetric packed INT4; "
        "decode this model with the tool that made it.",
        declared.origin, kConfigKey, error.what());
  }
  // The dtype of the codes tells the two kinds of FP8 apart.
  for (size_t i = 0, count = declared.encodings.size(); i < count; ++i) {
    Encoding wider = declared.encodings[i];
    if (std::exchange(wider.scheme.element, Element::e5m2) == Element::e4m3) declared.encodings.push_back(wider);
  }
  return declared;
}

bool is_calibration(std::string_view name) {
  constexpr std::array kEndings{
      ".input_scale", ".input_global_scale", "activation_scale", ".output_scale", ".q_scale", ".k_scale",
      ".v_scale",     ".kv_scale",           ".prob_scale"};
  return std::any_of(kEndings.begin(), kEndings.end(), [&](const char* ending) { return name.ends_with(ending); });
}

std::string describe(const BlockScheme& scheme) {
  constexpr std::array kNames{"E4M3", "E5M2", "E2M1", "INT4"};
  const char* element = kNames[static_cast<size_t>(scheme.element)];
  if (scheme.columns == kWholeAxis) return fmt::format("{} scaled by {}", element, scheme.rows == 1 ? "row" : "tensor");
  return fmt::format("{} in blocks of {} x {}", element, scheme.rows, scheme.columns);
}

}  // namespace mbridge::quantised
