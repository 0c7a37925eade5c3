#pragma once

#include "core/base/json.hpp"
#include "core/bridge/quantised/packing.hpp"
#include "core/io/file.hpp"

// What a Hugging Face folder says of its quantisation.
namespace mbridge::quantised {

constexpr const char* kConfigKey = "quantization_config";
constexpr const char* kModelOptFile = "hf_quant_config.json";  // older exports say nothing in config.json

// Each loader's names for the tensors of a scheme.
Encoding as_transformers(const BlockScheme& scheme);
Encoding as_compressed_tensors(const BlockScheme& scheme);
constexpr Encoding kMxfp4Blocks{kMxfp4, "_blocks", "_scales", "", /*transposed=*/true};

struct Declaration {
  std::string method;  // empty if the folder declares none
  std::string origin;
  std::vector<Encoding> encodings;  // that its weights may have
};

// Refuses a scheme that cannot be decoded.
Declaration read_declaration(const Path& folder);

// Whether a tensor describes activations or the KV cache. Such scales come from calibration, not from weights.
bool is_calibration(std::string_view name);

// "E4M3 in blocks of 128 x 128"
std::string describe(const BlockScheme& scheme);

}  // namespace mbridge::quantised
