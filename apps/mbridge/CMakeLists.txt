add_executable(mbridge command.cpp main.cpp selftest.cpp)
target_link_libraries(mbridge PRIVATE mbridge_base mbridge_selftest CLI11::CLI11)
set_target_properties(mbridge PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
install(TARGETS mbridge RUNTIME DESTINATION bin)
