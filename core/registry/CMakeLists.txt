mbridge_library(registry
  SOURCES description.cpp host.cpp registry.cpp
  USES mbridge_io mbridge::sdk)
add_dependencies(mbridge_registry plugins)
