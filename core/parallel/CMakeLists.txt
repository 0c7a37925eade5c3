mbridge_library(parallel
  SOURCES launch.cpp layout.cpp pipeline.cpp ranks.cpp thread_transport.cpp timetable.cpp
  USES mbridge_graph)
if(MPI_C_FOUND)
  mbridge_module(mpi SOURCES mpi_team.cpp mpi_transport.cpp USES MPI::MPI_C)
  target_compile_definitions(mbridge_mpi_module PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  add_dependencies(mbridge_parallel mbridge_mpi_module)
endif()

find_package(CUDAToolkit 13 QUIET)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
if(MBRIDGE_CUDA AND CUDAToolkit_FOUND AND NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
  mbridge_module(nccl SOURCES nccl_transport.cpp USES CUDA::cudart_static ${NCCL_LIBRARY})
  target_include_directories(mbridge_nccl_module SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_options(mbridge_nccl_module PRIVATE LINKER:--no-undefined)
endif()
