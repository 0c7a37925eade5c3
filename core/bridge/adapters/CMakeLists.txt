target_sources(mbridge_bridge PRIVATE
  adapter.cpp assembled_source.cpp base_check.cpp block_cache.cpp factor.cpp fitting.cpp megatron_layout.cpp
  megatron_reader.cpp megatron_record.cpp megatron_writer.cpp merge.cpp merge_kernel.cpp merged_source.cpp
  peft_config.cpp peft_reader.cpp peft_writer.cpp projections.cpp stacking.cpp summary.cpp)
target_link_libraries(mbridge_bridge PRIVATE PkgConfig::hwy)
