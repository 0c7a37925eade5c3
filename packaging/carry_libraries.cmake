# Puts the converter's libraries into the archive, with their licences.
find_program(PATCHELF patchelf REQUIRED)

# The C and C++ runtimes stay the machine's: its MPI, its driver and plugins built on it may need newer ones than ours.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES "${program}" MODULES ${converter_parts} RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")

file(MAKE_DIRECTORY "${prefix}/lib/mbridge/libraries" "${documents}/licenses")
set(packages libcli11-dev nlohmann-json3-dev)  # these are compiled in
foreach(library IN LISTS libraries)
  get_filename_component(name "${library}" NAME)
  file(COPY_FILE "${library}" "${prefix}/lib/mbridge/libraries/${name}")
  execute_process(COMMAND dpkg-query --search "*/${name}" OUTPUT_VARIABLE owner COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "^[^:]+" package "${owner}")
  list(APPEND packages ${package})
endforeach()
foreach(package IN LISTS packages)
  file(COPY_FILE /usr/share/doc/${package}/copyright "${documents}/licenses/${package}")
endforeach()

# Unlike a RUNPATH, an RPATH also serves what the program loads, and comes before a conda environment's LD_LIBRARY_PATH.
execute_process(COMMAND "${PATCHELF}" --force-rpath --set-rpath "$ORIGIN/../lib/mbridge/libraries" "${program}"
  COMMAND_ERROR_IS_FATAL ANY)
