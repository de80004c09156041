# The SDK is NVIDIA's wheels, where scripts/setup has put them in the build folder, else a CUDA toolkit with cuDNN. The
# wheels have neither nvcc nor unversioned libraries, so FindCUDAToolkit is of no use.
file(GLOB wheels LIST_DIRECTORIES true ${PROJECT_BINARY_DIR}/cuda/lib/python*/site-packages/nvidia/*)
set(roots ${wheels} $ENV{CUDA_HOME} /usr/local/cuda)

function(is_cuda_13 result folder)
  file(STRINGS ${folder}/cuda_runtime_api.h version REGEX "^#define CUDART_VERSION +13")
  if(NOT version)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(is_recent_cudnn result folder)
  file(STRINGS ${folder}/cudnn_version.h lines REGEX "^#define CUDNN_M(AJ|IN)OR ")
  string(REGEX MATCHALL "[0-9]+" version "${lines}")
  list(JOIN version . version)
  if(version VERSION_LESS 9.15)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_path(cuda_headers cuda_runtime_api.h HINTS ${roots} PATH_SUFFIXES include VALIDATOR is_cuda_13 NO_CACHE)
find_path(cudnn_headers cudnn_version.h HINTS ${roots} PATH_SUFFIXES include VALIDATOR is_recent_cudnn NO_CACHE)
find_library(cudart libcudart.so.13 HINTS ${roots} PATH_SUFFIXES lib lib64 NO_CACHE)
find_library(nvrtc libnvrtc.so.13 HINTS ${roots} PATH_SUFFIXES lib lib64 NO_CACHE)
find_library(cublas libcublasLt.so.13 HINTS ${roots} PATH_SUFFIXES lib lib64 NO_CACHE)
find_library(cudnn libcudnn.so.9 HINTS ${roots} PATH_SUFFIXES lib lib64 NO_CACHE)
foreach(part cuda_headers cudnn_headers cudart nvrtc cublas cudnn)
  if(NOT ${part})
    message(STATUS "The cuda back end is left out: it needs CUDA 13 and cuDNN 9.15 or later (not found: ${part})")
    return()
  endif()
endforeach()

# Apart from the module, so that tests can plan with these where no device can be opened.
add_library(traind_cuda_libraries OBJECT
  cublas.cpp cudnn.cpp cudnn_attention.cpp cudnn_convolution.cpp cudnn_graph.cpp imports.cpp)
set_target_properties(traind_cuda_libraries PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(traind_cuda_libraries SYSTEM PUBLIC ${cuda_headers} ${cudnn_headers})
target_link_libraries(traind_cuda_libraries PUBLIC fmt::fmt ${CMAKE_DL_LIBS})
set_target_properties(traind_cuda_libraries PROPERTIES REAL_LIBRARIES "${cudnn};${nvrtc}")

traind_gpu_module(cuda SOURCES platform.cpp LIBRARIES traind_cuda_libraries ${cudart} ${nvrtc})
target_compile_definitions(traind_cuda PRIVATE TRAIND_VENDOR=cuda TRAIND_RTC=nvrtc)
set(opened ${cublas} ${cudnn})

find_path(nccl_headers nccl.h HINTS ${roots} PATH_SUFFIXES include NO_CACHE)
find_library(nccl libnccl.so.2 HINTS ${roots} PATH_SUFFIXES lib lib64 NO_CACHE)
if(nccl_headers AND nccl)
  target_sources(traind_cuda PRIVATE nccl.cpp)
  target_include_directories(traind_cuda SYSTEM PRIVATE ${nccl_headers})
  list(APPEND opened ${nccl})
else()
  message(STATUS "NCCL was not found, so a job on several NVIDIA GPUs exchanges through host memory")
  target_sources(traind_cuda PRIVATE no_nccl.cpp)
endif()

# The libraries that the module opens by name are looked for where they were found here, after LD_LIBRARY_PATH.
list(TRANSFORM opened REPLACE "/[^/]*$" "")
list(REMOVE_DUPLICATES opened)
set_target_properties(traind_cuda PROPERTIES INSTALL_RPATH "${opened}")
