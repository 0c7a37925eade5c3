include(sources.cmake)
mbridge_module(cuda_emulator SOURCES ${emulator_sources} USES mbridge_backends)
