if(TARGET mbridge_nccl_broadcast_module)
  find_package(CUDAToolkit REQUIRED)
  add_library(stand_in_nccl MODULE stand_in_nccl.cpp)
  target_include_directories(stand_in_nccl SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
  set_target_properties(stand_in_nccl PROPERTIES
    PREFIX "" CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
  add_dependencies(stand_in_nccl mbridge_nccl_broadcast_module)
endif()
