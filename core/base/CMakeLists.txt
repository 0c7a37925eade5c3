mbridge_library(base
  SOURCES dtype.cpp log.cpp module.cpp text.cpp
  USES fmt::fmt Threads::Threads
  PRIVATE spdlog::spdlog Boost::filesystem ${CMAKE_DL_LIBS})
set_source_files_properties(module.cpp PROPERTIES COMPILE_DEFINITIONS
  "MBRIDGE_VERSION=\"${PROJECT_VERSION}\";MBRIDGE_MODULE_DIR=\"${MBRIDGE_MODULE_DIR}\";MBRIDGE_PLUGIN_DIR=\"${MBRIDGE_PLUGIN_DIR}\"")
