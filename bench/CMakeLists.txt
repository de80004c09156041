find_package(benchmark REQUIRED)

add_executable(convolution_bench convolution.cpp)
target_link_libraries(convolution_bench PRIVATE traind_cpu benchmark::benchmark)
set_target_properties(convolution_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)

file(GLOB benches CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(bench ${benches})
  cmake_path(GET bench PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
