traind_library(tensor SOURCES layout.cpp type.cpp PUBLIC traind_base)
