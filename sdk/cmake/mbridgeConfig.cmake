# find_package(mbridge) gives mbridge_add_plugin(), the headers as mbridge::sdk, and the program as mbridge::mbridge.
# Inside mbridge's own build those exist already, so one CMakeLists.txt serves a plugin there and on its own.
if(NOT TARGET mbridge::sdk)
  include("${CMAKE_CURRENT_LIST_DIR}/mbridgeTargets.cmake")
  include("${CMAKE_CURRENT_LIST_DIR}/mbridgeAddPlugin.cmake")
  enable_testing()
endif()
