traind_test(conformance SOURCES conformance_test.cpp error_bounds_test.cpp mixed_precision_test.cpp tokens_test.cpp
  LIBRARIES traind_conformance traind_cpu traind_reference PkgConfig::HIGHWAY)

# The kernels cut their work by the number of threads.
add_test(NAME conformance_5_threads COMMAND conformance_test --gtest_filter=*Cpu*)
set_tests_properties(conformance_5_threads PROPERTIES ENVIRONMENT "OMP_NUM_THREADS=5;OMP_WAIT_POLICY=passive")
