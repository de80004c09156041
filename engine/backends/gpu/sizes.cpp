#include "engine/backends/gpu/sizes.h"

#include <fmt/core.h>

#include <array>
#include <bit>

namespace traind::gpu {

std::string Sizes::index(std::string_view name, int64_t value) {
  return add("alignas(8) Index", name, std::array{static_cast<uint64_t>(value)});
}

std::string Sizes::real(std::string_view name, float value) {
  return add("alignas(8) float", name, std::array<uint64_t, 1>{std::bit_cast<uint32_t>(value)});
}

std::string Sizes::indices(std::string_view name, Fields fields) {
  std::string members;
  std::vector<uint64_t> words;
  for (const auto& [field, value] : fields) {
    members += fmt::format("alignas(8) Index {}; ", field);
    words.push_back(value);
  }
  return add(fmt::format("struct {{ {}}}", members), name, words);
}

// Granlund and Montgomery: for n < 2^31 and d <= 2^l, n / d is n * ceil(2^(31 + l) / d) >> (31 + l).
std::string Sizes::radices(std::string_view type, std::string_view name, std::span<const int64_t> values) {
  std::vector<uint64_t> words;
  for (const uint64_t value : values) {
    const uint64_t shift = 31 + std::bit_width(value - 1);
    // A larger divisor means that Index has 64 bits.
    const uint64_t multiplier = shift < 63 ? ((uint64_t{1} << shift) + value - 1) / value : 0;
    words.insert(words.end(), {value, shift << 32 | multiplier});
  }
  return add(type, name, words);
}

std::string Sizes::add(std::string_view type, std::string_view name, std::span<const uint64_t> words) {
  const std::string line_end = fmt::format(" {};\n", name);
  if (members_.find(line_end) == std::string::npos) {
    members_.append(type).append(line_end);
    words_.insert(words_.end(), words.begin(), words.end());
  }
  return fmt::format("sizes.{}", name);
}

}  // namespace traind::gpu
