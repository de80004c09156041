traind_library(worker
  SOURCES checkpoint.cpp device.cpp job_device.cpp machine.cpp planner.cpp skipped_files.cpp spec/catalog.cpp
          spec/data_defaults.cpp spec/defaults.cpp spec/fields.cpp spec/recipe.cpp telemetry.cpp trainer.cpp
          validation.cpp weights.cpp
  PUBLIC traind_checkpoint traind_cpu traind_data traind_gpu traind_gpu_platform traind_proto traind_runtime traind_training)

add_subdirectory(selftest)

add_executable(traind-worker main.cpp)
target_link_libraries(traind-worker PRIVATE traind_selftest traind_worker)
