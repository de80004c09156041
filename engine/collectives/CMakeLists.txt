# Its CMake package also asks for the headers of transports that are not used here.
find_library(GLOO gloo REQUIRED)

traind_library(collectives SOURCES gloo.cpp process_group.cpp PUBLIC traind_base PRIVATE ${GLOO})
target_compile_options(traind_collectives PRIVATE -fopenmp-simd)
