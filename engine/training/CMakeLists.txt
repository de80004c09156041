traind_library(training SOURCES buckets.cpp steps.cpp PUBLIC traind_optim traind_tasks)
