// Usage: NAME_smoke FOLDER COUNT
// Gives a fuzz target each file in FOLDER, and then COUNT mutations of them, which are the same in every run. It prints
// how many inputs were accepted and how many refused. After a finding, FOLDER/last holds the input.

#include <fcntl.h>
#include <fmt/format.h>

#include <random>
#include <set>
#include <vector>

#include "base/file.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace traind::fuzz {

int accepted_inputs();

namespace {

void mutate(std::string& input, std::mt19937& random) {
  const size_t at = random() % (input.size() + 1);
  const size_t length = 1 + random() % 8;
  const size_t source = random() % (input.size() + 1);
  const auto byte = static_cast<char>(random());
  switch (random() % 8) {
    case 0: input.resize(at); break;
    case 1: input.erase(at, length); break;
    case 2: input.insert(at, input.substr(source, length)); break;
    case 3: input.replace(at, 1, 1, '\0'); break;
    case 4: input.replace(at, length, length, '\xff'); break;
    default: input.replace(at, 1, 1, byte);
  }
}

void run(const std::filesystem::path& folder, size_t mutations) {
  const std::set<std::filesystem::path> paths(std::filesystem::directory_iterator(folder), {});
  std::vector<std::string> seeds;
  seeds.reserve(paths.size());
  for (const auto& path : paths) seeds.push_back(File::open(path, O_RDONLY).read_all());
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  const size_t inputs = seeds.size() + mutations;
  for (size_t index = 0; index < inputs; ++index) {
    std::string input = seeds.at(index % seeds.size());
    for (size_t left = index < seeds.size() ? 0 : 1 + random() % 3; left > 0; --left) mutate(input, random);
    std::filesystem::remove(folder / "last");
    File::open(folder / "last", O_WRONLY | O_CREAT | O_EXCL).write(std::as_bytes(std::span(input)));
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(input.data()), input.size());
  }
  fmt::print("{} {}\n", accepted_inputs(), inputs - accepted_inputs());
}

}  // namespace
}  // namespace traind::fuzz

int main(int count, char** arguments) {
  if (count != 3) return 2;
  traind::fuzz::run(arguments[1], std::stoul(arguments[2]));
}
