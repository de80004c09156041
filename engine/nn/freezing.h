#pragma once

#include <string>
#include <vector>

namespace traind {

// Selects the tensors that training does not change.
struct Freezing {
  // Shell patterns over the names of modules and tensors, in which * matches dots too. Children go with their module.
  std::vector<std::string> globs;
  bool batch_norms = false;
  // If set, no running statistic changes, though norms that are not frozen still normalise by their batch.
  bool statistics = false;

  // Whether a glob matches the tensor or a module above it.
  bool covers(const std::string& tensor) const;

  // Refuses a glob that covers none of `tensors`, and suggests the nearest name.
  void check_against(const std::vector<std::string>& tensors) const;
};

}  // namespace traind
