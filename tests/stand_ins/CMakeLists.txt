# Libraries with the vendors' names, in build/stand-ins. The GPU modules run on them unchanged. They are never installed.
find_package(Boost REQUIRED COMPONENTS context)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand-ins)
add_custom_target(stand_ins ALL)

# Any program may load it, so it has its own copy of the little that it needs of traind.
add_library(stand_in_core SHARED
  calls.cpp context.cpp memory_ledger.cpp settings.cpp streams.cpp tensor.cpp
  ../emulator/host_compiler.cpp ../emulator/matrix_instructions.cpp ../emulator/multiprocessor.cpp
  ../../base/environment.cpp ../../base/file.cpp)
traind_embed(stand_in_core ../emulator/abi.h ../emulator/builtins.cuh)
target_compile_definitions(stand_in_core PRIVATE TRAIND_HOST_COMPILER="${CMAKE_CXX_COMPILER}")
target_link_libraries(stand_in_core PUBLIC fmt::fmt ${CMAKE_DL_LIBS} PRIVATE Boost::context)
set_source_files_properties(tensor.cpp PROPERTIES COMPILE_OPTIONS -O3)

# stand_in(FILE MODULE SOURCES ... [VERSIONS ...]) builds FILE with the headers and definitions of a GPU module. The
# loader insists on the symbol versions that the module was linked against, but not that they hold any symbol.
function(stand_in file module)
  cmake_parse_arguments(ARG "" "" "SOURCES;VERSIONS" ${ARGN})
  set(target stand_in_${file})
  add_library(${target} SHARED ${ARG_SOURCES})
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME ${file} SUFFIX "")
  target_include_directories(${target} SYSTEM PRIVATE "$<FILTER:$<TARGET_PROPERTY:${module},INCLUDE_DIRECTORIES>,EXCLUDE,^${PROJECT_SOURCE_DIR}$>")
  target_compile_definitions(${target} PRIVATE $<TARGET_PROPERTY:${module},COMPILE_DEFINITIONS>)
  target_link_libraries(${target} PRIVATE stand_in_core)
  if(ARG_VERSIONS)
    list(JOIN ARG_VERSIONS " {};\n" script)
    file(CONFIGURE OUTPUT ${file}.map CONTENT "${script} {};\n")
    target_link_options(${target} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/${file}.map)
  endif()
  add_dependencies(stand_ins ${target})
endfunction()

if(TARGET traind_cuda)
  file(CONFIGURE OUTPUT empty.c CONTENT "")
  stand_in(libcudart.so.13 traind_cuda SOURCES cuda_runtime.cpp graphs.cpp modules.cpp runtime.cpp VERSIONS libcudart.so.13)
  stand_in(libnvrtc.so.13 traind_cuda SOURCES rtc.cpp VERSIONS libnvrtc.so.13)
  stand_in(libnvrtc-builtins.so.13.0 traind_cuda SOURCES empty.c)
  stand_in(libcudnn_graph.so.9 traind_cuda SOURCES empty.c)
  stand_in(libcublasLt.so.13 traind_cuda SOURCES cublas.cpp)
  stand_in(libcudnn.so.9 traind_cuda SOURCES cudnn.cpp cudnn_convolution.cpp cudnn_engines.cpp cudnn_operations.cpp)
  get_target_property(cuda_sources traind_cuda SOURCES)
  if(nccl.cpp IN_LIST cuda_sources)
    stand_in(libnccl.so.2 traind_cuda SOURCES nccl.cpp)
  endif()
endif()

# HIP's file names and versions change with its releases, so they are read from the real library.
function(hip_stand_in real)
  execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${real} OUTPUT_VARIABLE headers COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "hip_[0-9.]+" versions "${headers}")
  list(REMOVE_DUPLICATES versions)
  string(REGEX MATCH "SONAME +([^\n]+)" ignored "${headers}")
  stand_in(${CMAKE_MATCH_1} traind_hip SOURCES ${ARGN} VERSIONS ${versions})
endfunction()

if(TARGET traind_hip AND HIP_RTC)
  hip_stand_in(${HIP_RUNTIME} hip_runtime.cpp graphs.cpp modules.cpp runtime.cpp)
  hip_stand_in(${HIP_RTC} rtc.cpp)
elseif(TARGET traind_hip)
  hip_stand_in(${HIP_RUNTIME} hip_runtime.cpp graphs.cpp modules.cpp rtc.cpp runtime.cpp)
endif()
