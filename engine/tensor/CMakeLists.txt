traind_library(tensor SOURCES type.cpp PUBLIC traind_base)
