# A folder may include only those before it in this list, which scripts/lint checks.
set(layers link onnx device artifacts config checkpoint plan inference train selftest)

list(REMOVE_ITEM layers onnx selftest)  # These two are libraries of their own.
list(TRANSFORM layers APPEND /*.cpp)
file(GLOB sources CONFIGURE_DEPENDS ${layers})
traind_library(worker
  SOURCES ${sources}
  PUBLIC traind_checkpoint traind_cpu traind_gpu traind_gpu_platform traind_proto traind_runtime traind_training
  PRIVATE traind_onnx traind_http_client nlohmann_json::nlohmann_json PkgConfig::XXHASH)

add_subdirectory(onnx)
add_subdirectory(selftest)

add_executable(traind-worker main.cpp)
target_link_libraries(traind-worker PRIVATE traind_selftest traind_worker)
