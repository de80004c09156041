traind_library(memory
  SOURCES checker.cpp footprint.cpp lifetimes.cpp placement.cpp plan.cpp
  PUBLIC traind_passes)
