traind_library(nn SOURCES dropout.cpp freezing.cpp layers.cpp scope.cpp PUBLIC traind_runtime)
