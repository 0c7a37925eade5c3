mbridge_library(servers
  SOURCES
    connection.cpp fit.cpp nccl_route.cpp server.cpp servers.cpp sglang.cpp shared_folder.cpp signal_hold.cpp
    trainer_sync.cpp vllm.cpp
  USES mbridge_live
  PRIVATE mbridge_hub)

# With the shared CUDA runtime, so that a test can stand in for it as for NCCL.
if(TARGET mbridge_nccl_module)
  find_package(CUDAToolkit REQUIRED)
  mbridge_module(nccl_broadcast SOURCES nccl_broadcaster.cpp USES CUDA::cudart ${NCCL_LIBRARY})
  target_include_directories(mbridge_nccl_broadcast_module SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_options(mbridge_nccl_broadcast_module PRIVATE LINKER:--no-undefined)
endif()
