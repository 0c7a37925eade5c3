#pragma once

#include "core/formats/source.hpp"
#include "core/registry/description.hpp"

// Parameters that Megatron stores as Hugging Face's value plus a constant. The sums are made and kept in float32.
namespace mbridge {

// From a description's parameters with one side's values to those with the values of the side `to`.
std::shared_ptr<const Source> with_offsets(std::shared_ptr<const Source> parameters, const Description& description,
                                           int to);

// The Hugging Face tensors that the offset and its removal would change in some bit. It reads only those with offsets.
std::vector<std::string> changed_by_offsets(const Source& hf, const Description& description);

}  // namespace mbridge
