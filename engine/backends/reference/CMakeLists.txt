traind_library(reference SOURCES attention.cpp backend.cpp error_bounds.cpp fused.cpp layers.cpp PUBLIC traind_runtime)
