#pragma once

#include "core/bridge/conversion.hpp"
#include "core/bridge/quantised/encoded_source.hpp"

// The last stage of an export: deciding which tensors are quantised, and how.
namespace mbridge::quantised {

struct QuantisedModel {
  std::shared_ptr<const EncodedSource> tensors;
  Json config_entries;  // to put into config.json
  std::vector<SideFile> side_files;
};

// Whether Hugging Face stores some quantisable weights as [in, out].
bool has_transposed_weights(const Description& description);

// The model with its experts apart, if they are fused and the format has no such form.
std::optional<Model> unfused_for_format(const Model& model, const ConversionOptions& options);

// `values` has the Hugging Face tensors of the model's description, in its order.
QuantisedModel quantise(const Model& model, const std::shared_ptr<const Source>& values,
                        const ConversionOptions& options);

}  // namespace mbridge::quantised
