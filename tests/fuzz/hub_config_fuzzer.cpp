// An input is the config.json of a model in the hub's cache.

#include "tests/fuzz/fuzzer.h"
#include "worker/artifacts/weights_file.h"

void traind::fuzz::parse(std::string_view input) {
  ::setenv("HF_HUB_OFFLINE", "1", 1);
  ::setenv("HF_HUB_CACHE", folder().c_str(), 1);
  std::filesystem::create_directories(folder() / "models--own--net/snapshots/main");
  file_of("models--own--net/snapshots/main/model.safetensors", {"\2\0\0\0\0\0\0\0{}", 10});
  file_of("models--own--net/snapshots/main/config.json", input);
  check_architecture(*open_weights("hf://own/net", DataRoots({folder()})), "vit_tiny_patch16_224", "model.name");
}
