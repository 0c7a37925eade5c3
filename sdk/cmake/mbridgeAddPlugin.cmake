# mbridge_add_plugin(NAME SOURCES... [TEST_MODELS FOLDERS...])
#
# Builds NAME.so as the target NAME_plugin, and installs it where mbridge looks. PLUGIN_VERSION is the project's version.
# Each folder holds a small config.json, and gets the test NAME.FOLDER, which runs `mbridge plugins check` on it.
function(mbridge_add_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "TEST_MODELS")
  set(target ${name}_plugin)
  set(version 0)
  if(PROJECT_VERSION)
    set(version ${PROJECT_VERSION})
  endif()

  add_library(${target} MODULE ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${target} PRIVATE mbridge::sdk)
  target_compile_definitions(${target} PRIVATE PLUGIN_VERSION="${version}")
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden CXX_STANDARD_REQUIRED ON)
  if(NOT CMAKE_CXX_STANDARD MATCHES "^2")
    set_target_properties(${target} PROPERTIES CXX_STANDARD 20)
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION lib/mbridge/plugins)

  foreach(model IN LISTS arg_TEST_MODELS)
    get_filename_component(folder "${model}" ABSOLUTE)
    get_filename_component(label "${folder}" NAME)
    if(NOT EXISTS "${folder}/config.json")
      message(FATAL_ERROR "mbridge_add_plugin(${name}): the test model ${folder} has no config.json")
    endif()
    add_test(NAME ${name}.${label}
      COMMAND mbridge::mbridge plugins check "$<TARGET_FILE:${target}>" --hf-model "${folder}")
  endforeach()
endfunction()
