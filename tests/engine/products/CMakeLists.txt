traind_test(products SOURCES products_test.cpp LIBRARIES traind_cpu traind_reference PkgConfig::HIGHWAY)

# The kernels cut their work by the number of threads.
foreach(threads 1 7 12)
  add_test(NAME products_${threads}_threads COMMAND products_test --gtest_filter=*/Best)
  set_tests_properties(products_${threads}_threads PROPERTIES
    ENVIRONMENT "OMP_NUM_THREADS=${threads};OMP_WAIT_POLICY=passive")
endforeach()
