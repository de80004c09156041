traind_library(conformance
  SOURCES carried_cases.cpp check.cpp fused_cases.cpp launch_check.cpp layer_cases.cpp random_graph.cpp
    token_cases.cpp trial.cpp
  PUBLIC traind_reference traind_runtime)
