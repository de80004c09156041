traind_library(training SOURCES buckets.cpp steps.cpp PUBLIC traind_models traind_optim)
