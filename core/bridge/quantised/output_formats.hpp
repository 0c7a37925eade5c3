#pragma once

#include "core/base/json.hpp"
#include "core/bridge/quantised/packing.hpp"

// The formats that can be written, and the configs that their loaders expect.
namespace mbridge::quantised {

constexpr std::string_view kSourceFormat = "source";  // whatever the model that it came from has

enum class Loader : uint8_t { transformers, transposed_experts, compressed_tensors };

struct OutputFormat {
  std::string name;
  Encoding encoding;
  Loader loader;
  std::string stored_as;  // the loader's name for it

  // `plain_modules` hold matrices that stay unquantised.
  Json config(const std::vector<std::string>& plain_modules) const;
};

std::vector<std::string> output_format_names();

// Models whose experts are stored as [in, out] have a layout of their own for MXFP4.
OutputFormat output_format(const std::string& name, bool has_transposed_experts);

}  // namespace mbridge::quantised
