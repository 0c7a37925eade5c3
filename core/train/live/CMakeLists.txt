mbridge_library(live
  SOURCES
    agreement.cpp bucket_files.cpp bucket_pool.cpp gatherer.cpp holdings.cpp live_model.cpp placing.cpp
    shared_staging.cpp stream_plan.cpp trainer_weights.cpp weight_stream.cpp whole_copy.cpp
  USES mbridge_train)
