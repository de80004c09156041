traind_library(selftest
  SOURCES checks.cpp command.cpp supervisor.cpp training.cpp
  PRIVATE traind_conformance traind_reference traind_worker CLI11::CLI11 PkgConfig::XXHASH)
set_source_files_properties(command.cpp PROPERTIES COMPILE_OPTIONS -O1)  # CLI11 is slow to optimise, and runs once.
