traind_library(memory SOURCES lifetimes.cpp placement.cpp plan.cpp PUBLIC traind_passes)
