find_package(CURL REQUIRED)

traind_library(worker
  SOURCES checkpoint.cpp device.cpp footprint.cpp inventory.cpp job_device.cpp lost_samples.cpp machine.cpp planner.cpp
          saver.cpp skipped_files.cpp start.cpp stepper.cpp stopping.cpp team.cpp telemetry.cpp trainer.cpp
          validation.cpp
          errands/answers.cpp errands/errand_device.cpp errands/evaluate.cpp errands/export_graph.cpp
          errands/input_array.cpp errands/masks.cpp errands/predict.cpp errands/profile.cpp errands/saved_model.cpp
          spec/array_defaults.cpp spec/catalog.cpp spec/data_defaults.cpp spec/defaults.cpp spec/feeds.cpp
          spec/fields.cpp spec/fine_tuning.cpp spec/job_model.cpp spec/lineage.cpp spec/phases.cpp
          spec/photo_defaults.cpp spec/recipe.cpp spec/stand_in.cpp spec/task.cpp spec/validation_list.cpp
          spec/volume_defaults.cpp
          weights/download.cpp weights/file.cpp weights/head.cpp weights/hub.cpp weights/initial.cpp
          weights/positions.cpp
  PUBLIC traind_checkpoint traind_cpu traind_data traind_gpu traind_gpu_platform traind_proto traind_runtime
         traind_training traind_volumes
  PRIVATE traind_collectives traind_onnx CURL::libcurl nlohmann_json::nlohmann_json PkgConfig::XXHASH)

add_subdirectory(budget)
add_subdirectory(gpu)
add_subdirectory(picture)
add_subdirectory(onnx)
add_subdirectory(selftest)

add_executable(traind-worker main.cpp)
target_link_libraries(traind-worker PRIVATE traind_collectives traind_selftest traind_worker)
