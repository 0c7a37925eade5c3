add_subdirectory(backends)
add_subdirectory(hub)
add_subdirectory(quantised)
