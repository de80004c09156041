traind_library(gpu
  SOURCES
    backend.cpp disk_cache.cpp exclusions.cpp graph_trial.cpp own_kernels.cpp queued_program.cpp recorder.cpp
    step_counts.cpp steps.cpp stream_exchange.cpp target.cpp test_bench.cpp transfers.cpp tuner.cpp unit.cpp
    combine/batch.cpp combine/combine.cpp combine/dependencies.cpp combine/pass_builder.cpp combine/passes.cpp
    fused/kernels.cpp
  PUBLIC traind_runtime
  PRIVATE PkgConfig::XXHASH Threads::Threads)
traind_embed(traind_gpu kernels/fused.cuh kernels/passes.cuh kernels/prelude.cuh kernels/radix.cuh kernels/seed.cuh)

add_subdirectory(layers)
target_link_libraries(traind_gpu PRIVATE traind_gpu_layers)
