find_package(GTest REQUIRED)

# traind_test(NAME SOURCES ... LIBRARIES ...) defines the program NAME_test and runs it under CTest.
function(traind_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${ARG_LIBRARIES} GTest::gmock GTest::gtest_main)
  target_compile_options(${name}_test PRIVATE -O0)  # The code under test is optimised; this halves the build.
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_test(NAME ${name} COMMAND ${name}_test)
  # Suites run side by side, so idle threads must not spin.
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "TRAIND_SHARED=${PROJECT_SOURCE_DIR}/../shared;OMP_WAIT_POLICY=passive")
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt engine/*/CMakeLists.txt)
foreach(suite ${suites})
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
