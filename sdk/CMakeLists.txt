add_library(mbridge_sdk INTERFACE)
add_library(mbridge::sdk ALIAS mbridge_sdk)
set_target_properties(mbridge_sdk PROPERTIES EXPORT_NAME sdk)
target_include_directories(mbridge_sdk INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
include(cmake/mbridgeAddPlugin.cmake)

install(DIRECTORY include/ DESTINATION include)
install(TARGETS mbridge_sdk EXPORT mbridge)

# The build tree holds the package too. Plugins of this build that are projects of their own find it there.
set(package_dir lib/cmake/mbridge)
set(package ${PROJECT_BINARY_DIR}/${package_dir})
set(mbridge_DIR ${package} PARENT_SCOPE)
export(EXPORT mbridge NAMESPACE mbridge:: FILE ${package}/mbridgeTargets.cmake)
install(EXPORT mbridge NAMESPACE mbridge:: FILE mbridgeTargets.cmake DESTINATION ${package_dir})
include(CMakePackageConfigHelpers)
write_basic_package_version_file(${package}/mbridgeConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${package}/mbridgeConfigVersion.cmake DESTINATION ${package_dir})
foreach(file mbridgeAddPlugin.cmake mbridgeConfig.cmake)
  configure_file(cmake/${file} ${package}/${file} COPYONLY)
  install(FILES cmake/${file} DESTINATION ${package_dir})
endforeach()

# What `mbridge plugins new` starts from.
foreach(file CMakeLists.txt plugin.cpp tiny/config.json)
  configure_file(template/${file} ${PROJECT_BINARY_DIR}/lib/mbridge/template/${file} COPYONLY)
endforeach()
install(DIRECTORY template DESTINATION lib/mbridge)
