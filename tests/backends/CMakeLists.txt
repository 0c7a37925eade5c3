mbridge_test(number_formats SOURCES formats_test.cpp USES mbridge_base)
mbridge_test(host_memory SOURCES host_memory_test.cpp USES mbridge_backends)

mbridge_test(cpu SOURCES cpu_test.cpp USES mbridge_selftest)
add_dependencies(cpu_test mbridge_cpu_module)

include(${PROJECT_SOURCE_DIR}/core/backends/cuda/emulator/sources.cmake)
mbridge_test(emulator
  SOURCES emulator_test.cpp libraries_test.cpp ${cuda_folder}/block_scaled_check.cpp ${emulator_sources}
  USES mbridge_selftest)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_options(emulator_test PRIVATE ${sanitizers} -O1 -g1)
target_link_options(emulator_test PRIVATE ${sanitizers})

if(TARGET mbridge_cuda_module)
  find_package(CUDAToolkit REQUIRED)
  mbridge_test(device SOURCES ../gpu/device_test.cpp USES mbridge_selftest CUDA::cudart_static)
  add_dependencies(device_test mbridge_cuda_module)
  set_tests_properties(device PROPERTIES SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")

  add_custom_target(bundle COMMAND ${PROJECT_SOURCE_DIR}/tests/gpu/make_bundle.sh ${PROJECT_BINARY_DIR} USES_TERMINAL)
  add_dependencies(bundle mbridge mbridge_cuda_emulator_module device_test)

  if(TARGET mbridge_nccl_module)
    mbridge_test(nccl SOURCES ../gpu/nccl_test.cpp USES mbridge_backends mbridge_graph)
    add_dependencies(nccl_test mbridge_cuda_module mbridge_nccl_module)
    set_tests_properties(nccl PROPERTIES SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
    add_dependencies(bundle nccl_test)
  endif()
else()
  add_custom_target(bundle
    COMMAND ${CMAKE_COMMAND} -E echo "The bundle needs the CUDA module: see docs/gpu.md."
    COMMAND ${CMAKE_COMMAND} -E false)
endif()
