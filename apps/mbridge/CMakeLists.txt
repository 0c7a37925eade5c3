add_executable(mbridge
  command.cpp export.cpp flags.cpp import.cpp inspect.cpp job.cpp main.cpp merge_lora.cpp plugins.cpp
  quantize.cpp selftest.cpp strip.cpp
  verify.cpp)
target_link_libraries(mbridge PRIVATE mbridge_bridge mbridge_parallel mbridge_selftest CLI11::CLI11)
set_target_properties(mbridge PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
install(TARGETS mbridge RUNTIME DESTINATION bin)
install(FILES ../compare_logits.py DESTINATION share/mbridge)
