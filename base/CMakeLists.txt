traind_library(base SOURCES file.cpp text.cpp PUBLIC fmt::fmt)
target_compile_definitions(traind_base PUBLIC TRAIND_VERSION="${PROJECT_VERSION}")
