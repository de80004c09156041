traind_library(gpu_checks
  SOURCES checks.cpp random_launch.cpp
  PUBLIC traind_conformance traind_emulator traind_reference GTest::gtest)
target_compile_options(traind_gpu_checks PRIVATE -O1)

traind_test(gpu SOURCES backend_test.cpp kernels_test.cpp models_test.cpp LIBRARIES traind_gpu_checks traind_training traind_cpu)

traind_test(combine SOURCES combine_test.cpp LIBRARIES traind_gpu_checks traind_gpu_platform traind_training)

# Linking the sanitizer is enough: the emulator then compiles kernels with it, and nothing else needs it.
traind_test(gpu_asan SOURCES asan_test.cpp LIBRARIES traind_gpu_checks)
target_link_options(gpu_asan_test PRIVATE -fsanitize=address)
