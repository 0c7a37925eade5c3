add_executable(hub_resolve hub_resolve.cpp)
target_link_libraries(hub_resolve PRIVATE mbridge_hub)
set_target_properties(hub_resolve PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
