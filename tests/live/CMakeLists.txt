mbridge_test(live SOURCES live_test.cpp USES mbridge_live)
add_dependencies(live_test mbridge_cpu_module plugins)

add_executable(stream_speed EXCLUDE_FROM_ALL stream_speed.cpp)
target_link_libraries(stream_speed PRIVATE mbridge_live)
set_target_properties(stream_speed PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
add_dependencies(stream_speed plugins)
