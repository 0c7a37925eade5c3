foreach(parser pickle safetensors zip)
  if(MBRIDGE_FUZZERS)
    add_executable(fuzz_${parser} ${parser}.cpp)
    target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${parser} OBJECT ${parser}.cpp) # so that every build and the linters see them
  endif()
  target_link_libraries(fuzz_${parser} PRIVATE mbridge_formats)
endforeach()
