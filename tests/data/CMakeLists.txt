add_executable(data_driver data_driver.cpp)
target_link_libraries(data_driver PRIVATE mbridge_data)
set_target_properties(data_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
