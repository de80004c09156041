target_sources(traind_cpu PRIVATE kernel.cpp machine.cpp terms.cpp tile_program.cpp tiling.cpp vector_ops.cpp)
