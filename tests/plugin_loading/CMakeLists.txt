# Plugins that lie where the program does not look by itself.
add_library(example MODULE ${PROJECT_SOURCE_DIR}/sdk/example/example.cpp)
add_library(faulty MODULE faulty.c)
foreach(plugin example faulty)
  target_link_libraries(${plugin} PRIVATE mbridge::sdk)
  set_target_properties(${plugin} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-plugins/${plugin})
endforeach()
