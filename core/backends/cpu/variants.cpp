#include "core/backends/cpu/variants.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/base/error.hpp"
#include "core/base/text.hpp"

namespace mbridge::cpu {

std::vector<std::string> usable_variants() {
  std::vector<std::string> variants;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512bf16")) variants.emplace_back("avx512_bf16");
  if (avx512) variants.emplace_back("avx512");
  if (avx2) variants.emplace_back("avx2");
#endif
  variants.emplace_back("baseline");
  return variants;
}

std::string chosen_module() {
  const auto usable = usable_variants();
  const char* asked = std::getenv("MBRIDGE_CPU_KERNELS");
  const std::string variant = asked != nullptr && *asked != '\0' ? asked : usable.front();
  if (std::find(usable.begin(), usable.end(), variant) == usable.end()) {
    fail("MBRIDGE_CPU_KERNELS is '{}', but this processor runs only {}", printable(variant),
         list_some(usable, usable.size()));
  }
  return variant == "baseline" ? "cpu" : "cpu_" + variant;
}

}  // namespace mbridge::cpu
