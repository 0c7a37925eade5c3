cmake_minimum_required(VERSION 3.22)
project(@NAME@ VERSION 0.1.0 LANGUAGES CXX)

find_package(mbridge 0.1 REQUIRED)

# Each test model is a folder with a small config.json. Add one for each variant that takes another path through the code.
mbridge_add_plugin(@NAME@ @NAME@.cpp TEST_MODELS tiny)
