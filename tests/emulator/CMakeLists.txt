find_package(Boost REQUIRED COMPONENTS context)

traind_library(emulator
  SOURCES emulator.cpp host_compiler.cpp multiprocessor.cpp
  PUBLIC traind_gpu
  PRIVATE Boost::context ${CMAKE_DL_LIBS})
traind_embed(traind_emulator abi.h builtins.cuh)
target_compile_definitions(traind_emulator PRIVATE TRAIND_HOST_COMPILER="${CMAKE_CXX_COMPILER}")
