mbridge_library(io
  SOURCES crc.cpp file.cpp file_image.cpp file_set.cpp image_writer.cpp progress.cpp staging.cpp
  USES mbridge_base
  PRIVATE PkgConfig::isal)
add_subdirectory(hub)
