mbridge_library(parallel
  SOURCES launch.cpp layout.cpp pipeline.cpp ranks.cpp thread_transport.cpp timetable.cpp
  USES mbridge_graph)
if(MPI_C_FOUND)
  mbridge_module(mpi SOURCES mpi_team.cpp mpi_transport.cpp USES MPI::MPI_C)
  target_compile_definitions(mbridge_mpi_module PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  add_dependencies(mbridge_parallel mbridge_mpi_module)
endif()
