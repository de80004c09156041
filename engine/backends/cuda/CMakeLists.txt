# The SDK is a CUDA toolkit with cuDNN, or NVIDIA's wheels, which scripts/setup unpacks into the build folder. The wheels
# have neither nvcc nor unversioned libraries, so FindCUDAToolkit is of no use.
set(wheels ${PROJECT_BINARY_DIR}/cuda/nvidia)
set(TRAIND_CUDA_ROOTS $ENV{CUDA_HOME} /usr/local/cuda ${wheels}/cu13 ${wheels}/cudnn
    CACHE STRING "Folders whose include and lib hold CUDA 13 and cuDNN 9")

set(sdk CUDA_INCLUDE_DIR CUDNN_INCLUDE_DIR)
find_path(CUDA_INCLUDE_DIR cublasLt.h HINTS ${TRAIND_CUDA_ROOTS} PATH_SUFFIXES include)
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${TRAIND_CUDA_ROOTS} PATH_SUFFIXES include)
foreach(file cudart.so.13 nvrtc.so.13 cublasLt.so.13 cudnn.so.9)
  string(REGEX REPLACE "\\..*" "" name ${file})
  find_library(CUDA_${name} lib${file} HINTS ${TRAIND_CUDA_ROOTS} PATH_SUFFIXES lib lib64)
  list(APPEND sdk CUDA_${name})
endforeach()
foreach(part ${sdk})
  if(NOT ${part})
    message(STATUS "CUDA 13 with cuDNN 9 was not found (${part}), so the cuda back end is left out")
    return()
  endif()
endforeach()

# Apart from the module, so that tests can plan with these where no device can be opened.
add_library(traind_cuda_libraries OBJECT cublas.cpp cudnn.cpp cudnn_attention.cpp cudnn_convolution.cpp cudnn_graph.cpp)
set_target_properties(traind_cuda_libraries PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(traind_cuda_libraries SYSTEM PUBLIC ${CUDA_INCLUDE_DIR} ${CUDNN_INCLUDE_DIR})
target_link_libraries(traind_cuda_libraries PUBLIC fmt::fmt ${CUDA_cudnn})

traind_gpu_module(cuda SOURCES platform.cpp LIBRARIES traind_cuda_libraries ${CUDA_cudart} ${CUDA_nvrtc} ${CUDA_cublasLt})
target_compile_definitions(traind_cuda PRIVATE TRAIND_VENDOR=cuda TRAIND_RTC=nvrtc)
