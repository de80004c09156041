traind_library(gpu
  SOURCES
    backend.cpp disk_cache.cpp exclusions.cpp fused.cpp fused_mapping.cpp own_kernels.cpp queued_program.cpp
    recorder.cpp stream_exchange.cpp target.cpp test_bench.cpp transfers.cpp tuner.cpp unit.cpp
  PUBLIC traind_runtime
  PRIVATE PkgConfig::XXHASH Threads::Threads)
traind_embed(traind_gpu kernels/fused.cuh kernels/prelude.cuh kernels/radix.cuh kernels/seed.cuh)

add_subdirectory(layers)
target_link_libraries(traind_gpu PRIVATE traind_gpu_layers)
