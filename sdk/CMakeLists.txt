add_library(mbridge_sdk INTERFACE)
add_library(mbridge::sdk ALIAS mbridge_sdk)
target_include_directories(mbridge_sdk INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}/include)
install(DIRECTORY include/ DESTINATION include)

# mbridge_add_plugin(NAME SOURCES...) builds NAME.so where the program looks for plugins.
function(mbridge_add_plugin name)
  add_library(${name}_plugin MODULE ${ARGN})
  target_link_libraries(${name}_plugin PRIVATE mbridge::sdk)
  target_compile_definitions(${name}_plugin PRIVATE PLUGIN_VERSION="${PROJECT_VERSION}")
  set_target_properties(${name}_plugin PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${MBRIDGE_PLUGIN_DIR})
  install(TARGETS ${name}_plugin LIBRARY DESTINATION ${MBRIDGE_PLUGIN_DIR})
  add_dependencies(plugins ${name}_plugin)
endfunction()
add_custom_target(plugins)
