cmake_minimum_required(VERSION 3.25)
project(traind VERSION 0.1.0 LANGUAGES C CXX)

option(TRAIND_TESTS "Build the tests and benchmarks" ON)

include(cmake/toolchain.cmake)
include(cmake/dependencies.cmake)
include(cmake/embed.cmake)

add_subdirectory(base)
add_subdirectory(proto)
add_subdirectory(engine)
add_subdirectory(worker)
add_subdirectory(server)
add_subdirectory(client)
include(cmake/install.cmake)

if(TRAIND_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
