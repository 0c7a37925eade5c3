# The build tree has the shape of an installation, so the program finds its parts in the same way in both.
set(MBRIDGE_MODULE_DIR lib/mbridge/modules)
set(MBRIDGE_PLUGIN_DIR lib/mbridge/plugins)

# mbridge_library(NAME SOURCES ... [USES public dependencies] [PRIVATE others]) defines mbridge_NAME.
function(mbridge_library name)
  cmake_parse_arguments(arg "" "" "SOURCES;USES;PRIVATE" ${ARGN})
  add_library(mbridge_${name} STATIC ${arg_SOURCES})
  target_include_directories(mbridge_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(mbridge_${name} PUBLIC ${arg_USES} PRIVATE ${arg_PRIVATE})
endfunction()

# A part with heavy dependencies, loaded only when a job needs it: see base/module.hpp.
function(mbridge_module name)
  cmake_parse_arguments(arg "" "" "SOURCES;USES" ${ARGN})
  add_library(mbridge_${name}_module MODULE ${arg_SOURCES})
  target_link_libraries(mbridge_${name}_module PRIVATE mbridge_base ${arg_USES})
  set_target_properties(mbridge_${name}_module PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${MBRIDGE_MODULE_DIR})
  install(TARGETS mbridge_${name}_module LIBRARY DESTINATION ${MBRIDGE_MODULE_DIR})
endfunction()

# A GoogleTest program. It lies beside mbridge, so that it finds the same modules and plugins.
function(mbridge_test name)
  cmake_parse_arguments(arg "" "" "SOURCES;USES" ${ARGN})
  add_executable(${name}_test ${arg_SOURCES})
  target_link_libraries(${name}_test PRIVATE GTest::gmock GTest::gtest_main ${arg_USES})
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
endfunction()
