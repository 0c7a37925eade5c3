cmake_minimum_required(VERSION 3.22)
project(example_c VERSION 1.0 LANGUAGES C)

find_package(mbridge 0.1 REQUIRED)
mbridge_add_plugin(example_c example.c TEST_MODELS tiny)
