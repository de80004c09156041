traind_test(checkpoint SOURCES safetensors_test.cpp LIBRARIES traind_checkpoint PkgConfig::XXHASH)
