traind_library(nn SOURCES layers.cpp scope.cpp PUBLIC traind_runtime)
