find_package(PNG REQUIRED)

traind_test(worker SOURCES data_wait_test.cpp detector_design_test.cpp estimate_test.cpp patch_keys_test.cpp spec_test.cpp trainer_test.cpp
  LIBRARIES traind_worker PNG::PNG)
traind_test(onnx SOURCES model_writer_test.cpp onnx_test.cpp LIBRARIES traind_cpu traind_onnx traind_runtime)
target_compile_definitions(onnx_test PRIVATE TRAIND_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
