add_library(mbridge_sdk INTERFACE)
add_library(mbridge::sdk ALIAS mbridge_sdk)
set_target_properties(mbridge_sdk PROPERTIES EXPORT_NAME sdk)
target_include_directories(mbridge_sdk INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
include(cmake/mbridgeAddPlugin.cmake)

# The plugins of this build that are projects of their own find the package here.
set(package_dir lib/cmake/mbridge)
set(package ${CMAKE_CURRENT_BINARY_DIR}/package)
set(mbridge_DIR ${package} PARENT_SCOPE)
configure_file(cmake/mbridgeConfig.cmake ${package}/mbridgeConfig.cmake COPYONLY)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(${package}/mbridgeConfigVersion.cmake COMPATIBILITY SameMajorVersion)

install(DIRECTORY include/ DESTINATION include)
install(TARGETS mbridge_sdk EXPORT mbridge)
install(EXPORT mbridge NAMESPACE mbridge:: FILE mbridgeTargets.cmake DESTINATION ${package_dir})
install(FILES cmake/mbridgeAddPlugin.cmake cmake/mbridgeConfig.cmake ${package}/mbridgeConfigVersion.cmake
  DESTINATION ${package_dir})
