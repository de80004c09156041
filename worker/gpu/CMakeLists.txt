target_sources(traind_worker PRIVATE probe.cpp reserve.cpp)
