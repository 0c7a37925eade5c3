# Plugins that lie where the program does not look by itself, each in a folder of its own. None is installed.
add_custom_target(test_plugins ALL)
foreach(name example example_c)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-plugins/${name})
  add_subdirectory(${PROJECT_SOURCE_DIR}/sdk/${name} ${name} EXCLUDE_FROM_ALL)
  add_dependencies(test_plugins ${name}_plugin)
endforeach()

function(test_plugin name source headers)
  add_library(${name} MODULE ${source})
  target_include_directories(${name} PRIVATE ${headers})
  set_target_properties(${name} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-plugins/${name})
  add_dependencies(test_plugins ${name})
endfunction()

test_plugin(earlier earlier.c "")
test_plugin(faulty faulty.c ${PROJECT_SOURCE_DIR}/sdk/include)
test_plugin(first_release ${PROJECT_SOURCE_DIR}/sdk/example_c/example.c first_release)
test_plugin(wrong wrong.cpp ${PROJECT_SOURCE_DIR}/sdk/include)
