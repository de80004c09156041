traind_library(training SOURCES buckets.cpp forward.cpp index_faults.cpp own_outputs.cpp steps.cpp
  PUBLIC traind_optim traind_tasks)
