traind_library(checkpoint
  SOURCES safetensors.cpp
  PUBLIC traind_tensor
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::XXHASH)
