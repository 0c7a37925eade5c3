cmake_minimum_required(VERSION 3.22)
project(llama VERSION 0.1.0 LANGUAGES CXX)

find_package(mbridge 0.1 REQUIRED)
mbridge_add_plugin(llama llama.cpp TEST_MODELS tiny)
