mbridge_test(block_kernels SOURCES block_kernels_test.cpp USES mbridge_precision PkgConfig::hwy)
mbridge_test(quantised_sources SOURCES sources_test.cpp USES mbridge_bridge)
