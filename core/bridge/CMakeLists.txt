mbridge_library(bridge
  SOURCES
    checkpoint.cpp classifier.cpp common_state.cpp comparison.cpp conversion.cpp export.cpp import.cpp inspection.cpp
    carried_weights.cpp iteration_files.cpp offsets.cpp reshaping.cpp
    mapped_source.cpp megatron_keys.cpp megatron_names.cpp model.cpp model_config.cpp model_from_hf.cpp
    model_from_megatron.cpp output.cpp paired_layers.cpp parallel_sizes.cpp provenance.cpp rank_files.cpp run_config.cpp
    saved_arguments.cpp saved_settings.cpp settings.cpp side_files.cpp strip.cpp tensor_audit.cpp tokenizer.cpp
    training_arguments.cpp verification.cpp watch.cpp
  USES mbridge_formats mbridge_registry
  PRIVATE mbridge_hub PkgConfig::yaml)
add_subdirectory(adapters)
add_subdirectory(quantised)
