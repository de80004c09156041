find_package(Boost REQUIRED COMPONENTS context)

traind_library(emulator
  SOURCES emulator.cpp host_compiler.cpp matrix_instructions.cpp multiprocessor.cpp
  PUBLIC traind_gpu
  PRIVATE Boost::context ${CMAKE_DL_LIBS})
traind_embed(traind_emulator abi.h builtins.cuh)
target_compile_definitions(traind_emulator PRIVATE TRAIND_HOST_COMPILER="${CMAKE_CXX_COMPILER}")

# Only the archive is linked, as the program that loads a module has the engine.
set_target_properties(traind_emulator PROPERTIES POSITION_INDEPENDENT_CODE ON)
traind_gpu_module(emulated FOR_TESTS SOURCES module.cpp LIBRARIES $<TARGET_FILE:traind_emulator> Boost::context)
add_dependencies(traind_emulated traind_emulator)

traind_test(emulator SOURCES emulator_test.cpp mma_test.cpp LIBRARIES traind_emulator traind_gpu_layers traind_gpu_platform)
add_dependencies(emulator_test traind_emulated)
