target_sources(mbridge_bridge PRIVATE
  decoded_source.cpp encoded_source.cpp encoder.cpp error_report.cpp input_formats.cpp measurement.cpp
  output_formats.cpp packing.cpp quantise.cpp)
