target_sources(traind_worker PRIVATE advice.cpp phase_planner.cpp)
