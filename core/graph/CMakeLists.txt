mbridge_library(graph
  SOURCES
    batch.cpp collectives.cpp delayed_scales.cpp executor.cpp graph.cpp image_layout.cpp low_precision.cpp
    memory_plan.cpp op_kinds.cpp pass.cpp resident_weights.cpp scaled_codes.cpp shards.cpp value.cpp weights.cpp
    ops/adapters.cpp ops/dispatch.cpp ops/glue.cpp ops/head.cpp ops/journey.cpp ops/layers.cpp ops/linear.cpp
    ops/images.cpp ops/mixers.cpp ops/moves.cpp ops/router.cpp
  USES mbridge_bridge)
