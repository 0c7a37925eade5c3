add_subdirectory(emulator)
if(NOT MBRIDGE_HAS_CUDA)
  return()
endif()

add_compile_options(
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-fvisibility=hidden;-Xptxas=--warn-on-spills>")
# fmt 9 turns constexpr off under nvcc, and then cannot be compiled as C++20.
add_compile_definitions($<$<COMPILE_LANGUAGE:CUDA>:FMT_USE_CONSTEXPR=1>)

# Hopper's own instructions exist on no other architecture.
add_library(mbridge_cuda_hopper OBJECT libraries/grouped_hopper.cu)
target_link_libraries(mbridge_cuda_hopper PRIVATE mbridge_base mbridge_nvidia)
set_target_properties(mbridge_cuda_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)

include(kernels/sources.cmake)
mbridge_module(cuda
  SOURCES ${kernel_sources} backend.cpp block_scaled_check.cpp context.cpp libraries/cublas.cpp libraries/cudnn.cpp
    libraries/grouped_ampere.cu libraries/libraries.cpp libraries/tables.cu
  USES mbridge_backends mbridge_cuda_hopper mbridge_nvidia)
list(TRANSFORM MBRIDGE_CUDA_ARCHITECTURES APPEND -real OUTPUT_VARIABLE machine_code_only)
set_target_properties(mbridge_cuda_module PROPERTIES CUDA_ARCHITECTURES "${machine_code_only}")
target_link_options(mbridge_cuda_module PRIVATE LINKER:--no-undefined)
