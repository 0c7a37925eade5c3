mbridge_library(precision
  SOURCES block_kernels.cpp box_copy.cpp vector_kernels.cpp
  USES mbridge_base
  PRIVATE PkgConfig::hwy)
