#pragma once

#include <string>
#include <string_view>

namespace traind {

// A device as users name it: "cuda:1", or "cuda" for the first.
struct DeviceName {
  std::string platform;  // "cpu", or the name of a GPU vendor's module.
  int index = 0;

  // Throws if `text` is not a device's name.
  static DeviceName parse(std::string_view text);

  bool is_cpu() const { return platform == "cpu"; }
  std::string text() const { return platform + ":" + std::to_string(index); }
};

}  // namespace traind
