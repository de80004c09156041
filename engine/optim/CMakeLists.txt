traind_library(optim SOURCES loss_scale.cpp optimizer.cpp schedule.cpp PUBLIC traind_nn)
