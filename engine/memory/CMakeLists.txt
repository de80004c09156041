traind_library(memory
  SOURCES
    checker.cpp footprint.cpp lifetimes.cpp order.cpp placement.cpp planner.cpp skyline.cpp
    recompute/search.cpp recompute/timeline.cpp
  PUBLIC traind_passes)
