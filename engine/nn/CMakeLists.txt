traind_library(nn SOURCES dropout.cpp freezing.cpp layers.cpp lora.cpp scope.cpp weight_uses.cpp PUBLIC traind_runtime)
