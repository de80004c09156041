traind_library(reference SOURCES backend.cpp fused.cpp layers.cpp PUBLIC traind_runtime)
