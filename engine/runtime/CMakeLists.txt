traind_library(runtime
  SOURCES allocator.cpp exchange.cpp executor.cpp host_backend.cpp state.cpp
  PUBLIC traind_memory
  PRIVATE PkgConfig::XXHASH Threads::Threads)
