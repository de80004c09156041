#include <vector>

#include "engine/data/npy_array.h"
#include "tests/fuzz/fuzzer.h"

void traind::fuzz::parse(std::string_view input) {
  const NpyArray array(file_of("x.npy", input));
  require([&] {
    std::vector<float> values(array.shape().count());
    array.read(0, std::ssize(values), values.data());
    return values.size() <= input.size();
  });
}
