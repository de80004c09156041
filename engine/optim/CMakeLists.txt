traind_library(optim SOURCES optimizer.cpp schedule.cpp PUBLIC traind_nn)
