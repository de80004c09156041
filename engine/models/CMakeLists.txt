traind_library(models SOURCES model.cpp resnet.cpp PUBLIC traind_nn)
