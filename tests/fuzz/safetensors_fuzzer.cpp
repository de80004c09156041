#include "engine/checkpoint/safetensors.h"
#include "tests/fuzz/fuzzer.h"

void traind::fuzz::parse(std::string_view input) {
  const SafetensorsReader reader(file_of("model.safetensors", input));
  for (const auto& [name, tensor] : reader.tensors()) {
    require([&] { return reader.read(name, tensor.shape).size() <= input.size(); });
  }
}
