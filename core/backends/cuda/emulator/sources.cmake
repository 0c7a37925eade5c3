# Sets emulator_sources. Source properties hold for one folder, so each folder that compiles the emulator includes this.
include(${CMAKE_CURRENT_LIST_DIR}/../kernels/sources.cmake)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -fno-strict-aliasing)
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH cuda_folder)
set(emulator_sources ${kernel_sources} ${cuda_folder}/context.cpp ${cuda_folder}/emulator/backend.cpp
  ${cuda_folder}/emulator/fibers.cpp)
