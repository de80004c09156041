traind_test(passes SOURCES passes_test.cpp LIBRARIES traind_training traind_cpu traind_reference)
