# CPack's own search would make the libraries of every module, MPI and CUDA among them, a condition of installing.
file(GLOB optional_parts "${modules}/http.so" "${modules}/mpi.so")
set(scratch "${CPACK_TOPLEVEL_DIRECTORY}/relations")
# dpkg-shlibdeps expects the marks of a source folder and of a package's root.
file(WRITE "${scratch}/debian/control" "")
file(MAKE_DIRECTORY "${CPACK_TEMPORARY_DIRECTORY}/DEBIAN")
execute_process(COMMAND dpkg-shlibdeps -O -dDepends "${program}" ${converter_parts} -dRecommends ${optional_parts}
  WORKING_DIRECTORY "${scratch}" OUTPUT_VARIABLE relations COMMAND_ERROR_IS_FATAL ANY)
file(REMOVE_RECURSE "${CPACK_TEMPORARY_DIRECTORY}/DEBIAN")

string(REGEX MATCH "shlibs:Depends=([^\n]+)" _ "${relations}")
set(CPACK_DEBIAN_PACKAGE_DEPENDS "${CMAKE_MATCH_1}")
string(REGEX MATCH "shlibs:Recommends=([^\n]+)" _ "${relations}")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "${CMAKE_MATCH_1}, ca-certificates, python3-venv")
if(EXISTS "${modules}/mpi.so")
  string(APPEND CPACK_DEBIAN_PACKAGE_RECOMMENDS ", openmpi-bin")
endif()

file(COPY_FILE "${documents}/LICENSE" "${documents}/copyright")
