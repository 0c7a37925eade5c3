if(MBRIDGE_FUZZERS)
  return()
endif()
include(${PROJECT_SOURCE_DIR}/third_party/nanobind.cmake)
if(NOT nanobind_FOUND)
  message(STATUS "The Python package will not be built: ${Python_EXECUTABLE} has no nanobind")
  return()
endif()

nanobind_add_module(python_core NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN mbridge
  bindings/arrays.cpp
  bindings/calls.cpp
  bindings/live_model.cpp
  bindings/module.cpp
  bindings/network.cpp
  bindings/pretrained.cpp
  bindings/servers.cpp
  bindings/session.cpp
  bindings/streams.cpp
  bindings/ranks.cpp
)
target_link_libraries(python_core PRIVATE mbridge_servers mbridge_module mbridge_live mbridge_train Boost::filesystem)
add_dependencies(python_core mbridge_cpu_module plugins)

# The package is an installation of its own, with bin/ and lib/ inside. In the build tree it is made of links.
set(package ${PROJECT_BINARY_DIR}/python/mbridge_native)
set_target_properties(python_core PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS mbridge_native/*.py mbridge_native/py.typed)
foreach(target IN LISTS sources ITEMS ${PROJECT_BINARY_DIR}/bin ${PROJECT_BINARY_DIR}/lib)
  get_filename_component(name ${target} NAME)
  file(CREATE_LINK ${target} ${package}/${name} SYMBOLIC)
endforeach()

nanobind_add_stub(python_package MODULE _core OUTPUT ${package}/_core.pyi PYTHON_PATH ${package} DEPENDS python_core)

if(SKBUILD)
  install(TARGETS python_core LIBRARY DESTINATION .)
  install(FILES ${package}/_core.pyi DESTINATION .)
endif()
