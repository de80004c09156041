#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace traind {

// One list of a tf.train.Example. Its views point into the message.
struct Feature {
  std::string_view name;
  int64_t values = 0;
  // The first value: its bytes, or a number in decimal.
  std::string_view bytes;
  std::optional<std::string> number;
};

// Sorted by name. Refuses any other message.
std::vector<Feature> parse_example(std::string_view message);

}  // namespace traind
