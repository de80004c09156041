traind_test(training SOURCES training_test.cpp LIBRARIES traind_training traind_cpu)
