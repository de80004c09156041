traind_test(memory SOURCES budget_test.cpp sharing_test.cpp LIBRARIES traind_gpu_checks traind_training traind_cpu)
