mbridge_library(base
  SOURCES box.cpp box_index.cpp dtype.cpp interrupt.cpp json.cpp log.cpp mapping.cpp memory.cpp
    module.cpp text.cpp threads.cpp
  USES fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE spdlog::spdlog Boost::filesystem ${CMAKE_DL_LIBS})
set_source_files_properties(module.cpp PROPERTIES COMPILE_DEFINITIONS
  "MBRIDGE_VERSION=\"${PROJECT_VERSION}\";MBRIDGE_MODULE_DIR=\"${MBRIDGE_MODULE_DIR}\";MBRIDGE_PLUGIN_DIR=\"${MBRIDGE_PLUGIN_DIR}\"")
