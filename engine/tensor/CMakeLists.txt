traind_library(tensor SOURCES elements.cpp layout.cpp type.cpp PUBLIC traind_base)
