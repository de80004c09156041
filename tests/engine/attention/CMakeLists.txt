traind_test(attention SOURCES matrix_test.cpp slices_test.cpp
  LIBRARIES traind_gpu_checks traind_gpu_layers traind_gpu_platform traind_training traind_cpu)
