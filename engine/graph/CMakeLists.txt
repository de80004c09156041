traind_library(graph SOURCES boundary.cpp graph.cpp printer.cpp verifier.cpp PUBLIC traind_tensor)
