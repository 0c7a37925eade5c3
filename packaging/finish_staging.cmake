# CPack runs this on its own copy of the installation, so `cmake --install` and the wheel see none of it.
cmake_policy(VERSION 3.22)

set(prefix "${CPACK_TEMPORARY_DIRECTORY}${CPACK_PACKAGING_INSTALL_PREFIX}")
set(program "${prefix}/bin/mbridge")
set(modules "${prefix}/lib/mbridge/modules")
set(documents "${prefix}/share/doc/mbridge")
# What a conversion loads. `verify` computes logits on the CPU.
file(GLOB converter_parts "${prefix}/lib/mbridge/plugins/*.so" "${modules}/cpu*.so")

if(CPACK_GENERATOR STREQUAL "DEB")
  include("${CMAKE_CURRENT_LIST_DIR}/debian_relations.cmake")
else()
  include("${CMAKE_CURRENT_LIST_DIR}/carry_libraries.cmake")
endif()
