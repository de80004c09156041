find_package(OpenMP REQUIRED COMPONENTS CXX)
pkg_check_modules(HIGHWAY REQUIRED IMPORTED_TARGET GLOBAL libhwy)
# oneDNN's own CMake package would ask for OpenCL's headers.
find_library(ONEDNN dnnl REQUIRED)

traind_library(cpu
  SOURCES backend.cpp depthwise.cpp depthwise_strips.cpp gather.cpp pooling.cpp threads.cpp
  PUBLIC traind_runtime
  PRIVATE OpenMP::OpenMP_CXX PkgConfig::HIGHWAY ${ONEDNN})
target_compile_options(traind_cpu PRIVATE -O3)
# The kernels keep vectors in arrays, which SVE's sizeless types do not allow. SSSE3 would only lengthen the build.
target_compile_definitions(traind_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")

add_subdirectory(fused)
add_subdirectory(products)
