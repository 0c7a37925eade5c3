add_library(head_matrix_plugin MODULE head_matrix.cpp)
target_link_libraries(head_matrix_plugin PRIVATE mbridge::sdk)
set_target_properties(head_matrix_plugin PROPERTIES
  PREFIX "" OUTPUT_NAME head_matrix LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-plugins/ops)
