traind_gpu_module(probe FOR_TESTS SOURCES probe_module.cpp)

# A module that needs a library which the loader cannot find.
file(CONFIGURE OUTPUT empty.c CONTENT "")
add_library(out_of_reach SHARED empty.c)
traind_gpu_module(stranded FOR_TESTS SOURCES empty.c LIBRARIES -Wl,--no-as-needed out_of_reach)
set_target_properties(traind_stranded PROPERTIES SKIP_BUILD_RPATH ON)

traind_test(modules SOURCES modules_test.cpp LIBRARIES traind_gpu_platform)
add_dependencies(modules_test traind_probe traind_stranded)

traind_library(workloads SOURCES workloads.cpp PUBLIC traind_conformance traind_gpu traind_gpu_layers traind_training)
target_compile_definitions(traind_workloads PRIVATE
  TRAIND_KERNELS_FOLDER="${PROJECT_SOURCE_DIR}/engine/backends/gpu/kernels")

if(TARGET traind_cuda)
  add_library(libcuda_double SHARED libcuda_double.cpp)
  set_target_properties(libcuda_double PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
  # The adapters open the libraries by their names, and so find these, which are loaded already.
  get_target_property(real_libraries traind_cuda_libraries REAL_LIBRARIES)
  traind_test(cuda_libraries
    SOURCES cudnn_test.cpp
    LIBRARIES traind_cuda_libraries traind_workloads traind_gpu_platform traind_reference
              -Wl,--no-as-needed,--disable-new-dtags libcuda_double ${real_libraries})
else()
  add_test(NAME cuda_libraries COMMAND ${CMAKE_COMMAND} -E echo "skipped: no CUDA SDK; scripts/setup --dev installs one")
  set_tests_properties(cuda_libraries PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
endif()

traind_test(compilers
  SOURCES compiled.cpp compilers_test.cpp disassembly.cpp gates_test.cpp matrix_gates_test.cpp
  LIBRARIES traind_gpu_platform traind_workloads)
add_dependencies(compilers_test gpu_modules)
target_compile_definitions(compilers_test PRIVATE TRAIND_BUILD_FOLDER="${PROJECT_BINARY_DIR}")

# scripts/setup puts cuobjdump and ROCm 6's hipRTC among the tools.
file(GLOB wheel_tools ${PROJECT_BINARY_DIR}/tools/cuobjdump/lib/python*/site-packages/nvidia/cu13/bin)
find_program(cuobjdump cuobjdump HINTS ${wheel_tools} $ENV{CUDA_HOME}/bin /usr/local/cuda/bin NO_CACHE)
# HIP's compiler brings an LLVM that knows AMD's GPUs.
find_path(llvm_folder llvm-objdump HINTS $ENV{ROCM_PATH}/llvm/bin /opt/rocm/llvm/bin /usr/lib/llvm-15/bin
  NO_DEFAULT_PATH NO_CACHE)
set_source_files_properties(gates_test.cpp matrix_gates_test.cpp PROPERTIES
  COMPILE_DEFINITIONS "TRAIND_CUOBJDUMP=\"${cuobjdump}\";TRAIND_LLVM_FOLDER=\"${llvm_folder}\"")
set(rocm6 ${PROJECT_BINARY_DIR}/tools/rocm6/lib)
if(EXISTS ${rocm6}/libhiprtc.so.6)
  add_test(NAME compilers_rocm6 COMMAND compilers_test --gtest_also_run_disabled_tests --gtest_filter=*Rocm6*)
  set_tests_properties(compilers_rocm6 PROPERTIES ENVIRONMENT LD_PRELOAD=${rocm6}/libstdc++.so.6:${rocm6}/libhiprtc.so.6)
else()
  add_test(NAME compilers_rocm6 COMMAND ${CMAKE_COMMAND} -E echo "skipped: scripts/setup --gpu-sdks needs micromamba")
  set_tests_properties(compilers_rocm6 PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
endif()
