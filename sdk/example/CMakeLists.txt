cmake_minimum_required(VERSION 3.22)
project(example VERSION 1.0 LANGUAGES CXX)

find_package(mbridge 0.1 REQUIRED)
mbridge_add_plugin(example example.cpp TEST_MODELS tiny)
