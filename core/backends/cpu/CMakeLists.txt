# The kernels are compiled once for each instruction set, into a module each. variants.cpp chooses one at run time.
set(cpu_kernel_sources matrix/dots.cpp matrix/packing.cpp matrix/product.cpp matrix/tiles.cpp kernels/adapters.cpp
  kernels/attention_backward.cpp kernels/attention_forward.cpp kernels/convolution.cpp kernels/cross_entropy.cpp
  kernels/dispatch.cpp kernels/divergence.cpp kernels/elementwise.cpp kernels/embedding.cpp kernels/linear.cpp
  kernels/low_precision.cpp kernels/norm.cpp kernels/optimizer.cpp kernels/router.cpp kernels/scan_backward.cpp
  kernels/scan_forward.cpp)

add_library(mbridge_cpu_common OBJECT backend.cpp plugin_op.cpp thread_pool.cpp)
target_link_libraries(mbridge_cpu_common PRIVATE mbridge_backends)

function(cpu_variant name)
  mbridge_module(${name} SOURCES ${cpu_kernel_sources} USES mbridge_cpu_common mbridge_backends mbridge_precision)
  target_compile_options(mbridge_${name}_module PRIVATE -ffp-contract=fast -fno-math-errno -fno-strict-aliasing ${ARGN})
  target_link_options(mbridge_${name}_module PRIVATE $<$<NOT:$<BOOL:${MBRIDGE_FUZZERS}>>:LINKER:--no-undefined>)
  if(NOT name STREQUAL cpu)
    add_dependencies(mbridge_cpu_module mbridge_${name}_module)
  endif()
endfunction()

cpu_variant(cpu)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  cpu_variant(cpu_avx2 -mavx2 -mfma -mtune=haswell)
  cpu_variant(cpu_avx512 ${avx512})
  cpu_variant(cpu_avx512_bf16 ${avx512} -mavx512bf16)
  # One variant is enough for the linter, and the others build faster in one piece.
  set_target_properties(mbridge_cpu_module mbridge_cpu_avx2_module mbridge_cpu_avx512_module PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 EXPORT_COMPILE_COMMANDS OFF)
endif()
