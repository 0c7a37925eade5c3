#pragma once

#include <string>
#include <vector>

// The CPU back end is one module for each instruction set.
namespace mbridge::cpu {

// Those that this processor runs, best first: "avx512_bf16", "avx512", "avx2" and "baseline".
std::vector<std::string> usable_variants();

// The module of the best one, or of the one that MBRIDGE_CPU_KERNELS names.
std::string chosen_module();

}  // namespace mbridge::cpu
