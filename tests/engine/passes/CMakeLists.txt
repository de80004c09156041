traind_test(passes SOURCES narrow_test.cpp passes_test.cpp precision_test.cpp
  LIBRARIES traind_training traind_cpu traind_reference)
