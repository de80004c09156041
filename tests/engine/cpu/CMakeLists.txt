traind_test(cpu
  SOURCES checks.cpp fused_test.cpp programs_test.cpp windows_test.cpp
  LIBRARIES traind_conformance traind_cpu traind_reference PkgConfig::HIGHWAY)

# The kernels cut their work by the number of threads.
foreach(threads 1 3)
  add_test(NAME cpu_${threads}_threads COMMAND cpu_test --gtest_filter=-*Large*)
  set_tests_properties(cpu_${threads}_threads PROPERTIES ENVIRONMENT "OMP_NUM_THREADS=${threads};OMP_WAIT_POLICY=passive")
endforeach()
