add_executable(mbridge
  command.cpp completion.cpp dry_run.cpp export.cpp flags.cpp generate.cpp import.cpp inspect.cpp job.cpp logits.cpp
  main.cpp merge_lora.cpp plugins.cpp plugins_authoring.cpp quantize.cpp running.cpp selftest.cpp strip.cpp sync.cpp
  train.cpp verify.cpp)
target_link_libraries(mbridge PRIVATE mbridge_authoring mbridge_selftest mbridge_run CLI11::CLI11)
set_target_properties(mbridge PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_executable(mbridge::mbridge ALIAS mbridge)
install(TARGETS mbridge EXPORT mbridge RUNTIME DESTINATION bin)
foreach(script compare_logits.py compare_plugin.py)
  configure_file(../${script} ${PROJECT_BINARY_DIR}/share/mbridge/${script} COPYONLY)
  install(FILES ../${script} DESTINATION share/mbridge)
endforeach()
install(FILES completion.bash DESTINATION share/bash-completion/completions RENAME mbridge)
add_dependencies(mbridge mbridge_cpu_module)
include(swift.cmake)
