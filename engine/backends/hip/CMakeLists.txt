# HIP's own CMake package would ask for its compiler, which is needed only at run time, inside hipRTC.
find_path(HIP_INCLUDE_DIR hip/hiprtc.h HINTS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES include)
find_library(HIP_RUNTIME amdhip64 HINTS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES lib)
if(NOT HIP_INCLUDE_DIR OR NOT HIP_RUNTIME)
  message(STATUS "The hip back end is left out: it needs HIP 5.2 or later")
  return()
endif()

traind_gpu_module(hip SOURCES platform.cpp LIBRARIES ${HIP_RUNTIME})
target_include_directories(traind_hip SYSTEM PRIVATE ${HIP_INCLUDE_DIR})
target_compile_definitions(traind_hip PRIVATE __HIP_PLATFORM_AMD__ TRAIND_VENDOR=hip TRAIND_RTC=hiprtc)

# Before ROCm 5.3, hipRTC is part of the runtime.
cmake_path(GET HIP_RUNTIME PARENT_PATH folder)
find_library(HIP_RTC hiprtc PATHS ${folder} NO_DEFAULT_PATH)
if(HIP_RTC)
  target_link_libraries(traind_hip PRIVATE ${HIP_RTC})
endif()
