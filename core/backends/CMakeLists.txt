include(${PROJECT_SOURCE_DIR}/third_party/cuda.cmake)

mbridge_library(backends
  SOURCES cpu/variants.cpp host_backend.cpp host_memory.cpp op_context.cpp open_backend.cpp plugin_kernels.cpp
    reference/experts.cpp reference/layers.cpp reference/microscaling.cpp reference/mixers.cpp reference/reference.cpp
    reference/training.cpp
  USES mbridge_base mbridge::sdk)

mbridge_library(selftest
  SOURCES suite/cases.cpp suite/plugin_recipe.cpp suite/recipes.cpp suite/suite.cpp suite/trial.cpp
  USES mbridge_backends nlohmann_json::nlohmann_json)

add_subdirectory(cpu)
add_subdirectory(cuda)
