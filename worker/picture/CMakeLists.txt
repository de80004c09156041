target_sources(traind_worker PRIVATE arena_map.cpp picture.cpp svg.cpp)
