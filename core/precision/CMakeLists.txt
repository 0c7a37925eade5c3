mbridge_library(precision
  SOURCES box_copy.cpp vector_kernels.cpp
  USES mbridge_base
  PRIVATE PkgConfig::hwy)
