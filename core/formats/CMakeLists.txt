mbridge_library(formats
  SOURCES
    hf_weights.cpp pickle_reader.cpp pickle_value.cpp pickle_writer.cpp run_folder.cpp safetensors_reader.cpp
    safetensors_writer.cpp source.cpp stored_source.cpp torch_archive.cpp torch_dist_index_reader.cpp
    torch_dist_index_writer.cpp torch_dist_reader.cpp torch_dist_writer.cpp torch_files.cpp zip_reader.cpp
    zip_writer.cpp
  USES mbridge_io mbridge_precision)
