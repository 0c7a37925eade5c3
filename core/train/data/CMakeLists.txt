mbridge_library(recipe
  SOURCES ../recipe.cpp ../recipe_keys.cpp ../recipe_values.cpp ../schedule.cpp
  USES mbridge_base
  PRIVATE mbridge_io PkgConfig::yaml)

mbridge_library(data
  SOURCES
    ../event_file.cpp ../metrics.cpp blend.cpp cache.cpp dataset.cpp files.cpp id_rows.cpp json_corpus.cpp
    megatron_corpus.cpp packing.cpp prompt_corpus.cpp row_reader.cpp row_samples.cpp show_sample.cpp token_file.cpp
    image_cache.cpp image_index.cpp tokenizer.cpp tokenizer_files.cpp tokenizer_process.cpp
    scored_corpus.cpp scored_rows.cpp
  USES mbridge_io mbridge_recipe
  PRIVATE mbridge_hub PkgConfig::isal)

set(script_dir lib/mbridge/tokenizer)
foreach(script assistant_spans.py channel.py encoder.py image_rows.py pixels.py rewards.py rows.py serve.py
               new_tokens.py scored_rows.py serve_images.py tagged_chats.py traced_template.py)
  configure_file(python/${script} ${PROJECT_BINARY_DIR}/${script_dir}/${script} COPYONLY)
  install(FILES python/${script} DESTINATION ${script_dir})
endforeach()

install(DIRECTORY ${PROJECT_SOURCE_DIR}/recipes DESTINATION share/mbridge)
