#pragma once

#include "core/backends/cuda/libraries/tables.hpp"

// All experts' products in one CUTLASS kernel. a and b are aligned BF16. out is aligned too: fp32 and added to for a
// weight's gradient, and BF16 otherwise.
namespace mbridge::cuda {

// Needs compute capability 9.0 exactly.
void multiply_experts_on_hopper(Context& context, const Product& product, const ExpertTables& tables);

// Runs on 8.0 and everything after it.
void multiply_experts_on_ampere(Context& context, const Product& product, const ExpertTables& tables);

}  // namespace mbridge::cuda
