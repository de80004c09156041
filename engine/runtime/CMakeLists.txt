find_package(OpenMP REQUIRED COMPONENTS CXX)

traind_library(runtime
  SOURCES allocator.cpp exchange.cpp executor.cpp host_backend.cpp state.cpp
  PUBLIC traind_memory
  PRIVATE OpenMP::OpenMP_CXX PkgConfig::XXHASH Threads::Threads)
