#pragma once

#include <cstdint>
#include <string>

namespace traind::bench {

struct StepOptions {
  std::string model;
  int64_t batch = 0;
  int64_t size = 0;
  int steps = 2;
  size_t top = 20;
  std::string only;
};

// Prints the tables, and returns the exit status.
int profile_step(const StepOptions& options);

}  // namespace traind::bench
