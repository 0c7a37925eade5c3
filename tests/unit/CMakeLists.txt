mbridge_test(stream SOURCES box_copy_test.cpp stream_test.cpp USES mbridge_bridge PkgConfig::hwy)
mbridge_test(planning SOURCES planning_test.cpp USES mbridge_parallel)
