#include "core/bridge/quantised/output_formats.hpp"

#include "core/bridge/quantised/input_formats.hpp"

namespace mbridge::quantised {
namespace {

const std::vector<OutputFormat>& formats() {
  static const std::vector<OutputFormat> all{
      {"fp8", as_transformers(kBlockFp8), Loader::transformers, "fp8"},
      {"mxfp8", as_transformers(kMxfp8), Loader::transformers, "mxfp8"},
      {"mxfp8-ct", as_compressed_tensors(kMxfp8), Loader::compressed_tensors, "mxfp8-quantized"},
      {"mxfp4", as_compressed_tensors(kMxfp4), Loader::compressed_tensors, "mxfp4-pack-quantized"},
      {"nvfp4", as_compressed_tensors(kNvfp4), Loader::compressed_tensors, "nvfp4-pack-quantized"}};
  return all;
}

Json compressed_group(const OutputFormat& format) {
  const BlockScheme& scheme = format.encoding.scheme;
  Json numbers = {{"type", "float"},
                  {"num_bits", scheme.bits()},
                  {"strategy", scheme.power_of_two ? "group" : "tensor_group"},
                  {"group_size", scheme.columns},
                  {"scale_dtype", scheme.power_of_two ? "torch.uint8" : "torch.float8_e4m3fn"},
                  {"symmetric", true},
                  {"dynamic", false}};
  Json group = {{"targets", {"Linear"}}, {"format", format.stored_as}, {"weights", numbers}};
  // MXFP8 kernels scale activations as they go. Four-bit activations would need calibration.
  numbers["dynamic"] = true;
  group["input_activations"] = scheme.bits() == 8 ? numbers : Json();
  return group;
}

}  // namespace

Json OutputFormat::config(const std::vector<std::string>& plain_modules) const {
  if (loader == Loader::compressed_tensors) {
    return {{"quant_method", "compressed-tensors"},
            {"quantization_status", "compressed"},
            {"format", stored_as},
            {"config_groups", {{"group_0", compressed_group(*this)}}},
            {"ignore", plain_modules}};
  }
  Json config = {{"quant_method", stored_as}, {"modules_to_not_convert", plain_modules}};
  if (loader == Loader::transposed_experts) return config;
  config.update({{"fmt", "e4m3"},
                 {"activation_scheme", "dynamic"},
                 {"weight_block_size", {encoding.scheme.rows, encoding.scheme.columns}}});
  if (encoding.scheme.power_of_two) config["scale_fmt"] = "ue8m0";
  return config;
}

std::vector<std::string> output_format_names() {
  std::vector<std::string> names;
  for (const OutputFormat& format : formats()) names.push_back(format.name);
  return names;
}

OutputFormat output_format(const std::string& name, bool has_transposed_experts) {
  if (name == "mxfp4" && has_transposed_experts) return {name, kMxfp4Blocks, Loader::transposed_experts, "mxfp4"};
  for (const OutputFormat& format : formats()) {
    if (format.name == name) return format;
  }
  throw UsageError(fmt::format("{} is not a format that mbridge writes", name));
}

}  // namespace mbridge::quantised
