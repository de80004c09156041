traind_library(training SOURCES steps.cpp PUBLIC traind_models traind_optim)
