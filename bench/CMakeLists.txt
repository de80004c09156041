find_package(benchmark REQUIRED)

traind_library(peak SOURCES peak.cpp PUBLIC traind_cpu PRIVATE PkgConfig::HIGHWAY)
target_compile_definitions(traind_peak PRIVATE $<TARGET_PROPERTY:traind_cpu,COMPILE_DEFINITIONS>)

add_executable(peak_bench peak_main.cpp)
target_link_libraries(peak_bench PRIVATE traind_peak)
add_executable(convolution_bench convolution.cpp)
target_link_libraries(convolution_bench PRIVATE traind_peak benchmark::benchmark)
set_target_properties(peak_bench convolution_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)

file(GLOB benches CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(bench ${benches})
  cmake_path(GET bench PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
