traind_library(passes
  SOURCES
    autodiff.cpp compound.cpp fuse.cpp loop_nest.cpp lower.cpp narrow.cpp precision.cpp program.cpp rederive.cpp
    simplify.cpp
  PUBLIC traind_ops)
