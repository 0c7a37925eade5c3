target_sources(mbridge PRIVATE
  swift.cpp swift_export.cpp swift_flags.cpp swift_models.cpp swift_run_folder.cpp swift_steps.cpp swift_table.cpp
  swift_train.cpp)
# Beside the tokenizer's scripts, whose channel they use.
foreach(script swift_datasets.py swift_rewards.py swift_rows.py)
  configure_file(${script} ${PROJECT_BINARY_DIR}/lib/mbridge/tokenizer/${script} COPYONLY)
  install(FILES ${script} DESTINATION lib/mbridge/tokenizer)
endforeach()
