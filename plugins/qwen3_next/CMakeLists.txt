cmake_minimum_required(VERSION 3.22)
project(qwen3_next VERSION 0.1.0 LANGUAGES CXX)

find_package(mbridge 0.1 REQUIRED)
mbridge_add_plugin(qwen3_next
  qwen3_next.cpp delta_rule/cpu.cpp delta_rule/definition.cpp delta_rule/emulator.cpp delta_rule/reference.cpp
  TEST_MODELS test_models/next test_models/dense_with_tower)
set_source_files_properties(delta_rule/cpu.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast;-fno-math-errno")

# These two are mbridge's own options, so that inside its build the plugin follows it.
set(MBRIDGE_CUDA AUTO CACHE STRING "Build for CUDA: ON, OFF, or AUTO for whenever its parts are found")
set(MBRIDGE_CUDA_ARCHITECTURES "80;90a;100" CACHE STRING "The GPUs to compile kernels for")
if(MBRIDGE_CUDA STREQUAL AUTO)
  find_package(CUDAToolkit 13 QUIET)
elseif(MBRIDGE_CUDA)
  find_package(CUDAToolkit 13 REQUIRED)
endif()
if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  set(CMAKE_CUDA_ARCHITECTURES 80)  # only for CMake's own test of the compiler
  enable_language(CUDA)
  list(TRANSFORM MBRIDGE_CUDA_ARCHITECTURES APPEND -real OUTPUT_VARIABLE machine_code_only)
  target_sources(qwen3_next_plugin PRIVATE delta_rule/cuda.cu)
  target_compile_definitions(qwen3_next_plugin PRIVATE WITH_CUDA)
  target_link_libraries(qwen3_next_plugin PRIVATE CUDA::cudart_static)
  set_target_properties(qwen3_next_plugin PROPERTIES
    CUDA_ARCHITECTURES "${machine_code_only}" CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
endif()
