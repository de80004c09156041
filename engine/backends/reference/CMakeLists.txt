traind_library(reference SOURCES attention.cpp backend.cpp fused.cpp layers.cpp PUBLIC traind_runtime)
