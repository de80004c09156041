traind_library(conformance
  SOURCES check.cpp fused_cases.cpp layer_cases.cpp random_graph.cpp trial.cpp
  PUBLIC traind_runtime
  PRIVATE traind_reference)
