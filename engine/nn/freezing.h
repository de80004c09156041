#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace traind {

// Low-rank adaptation. The globs are as Freezing's.
struct Lora {
  int64_t rank = 0;
  double scale = 1;  // Of the factors' product.
  std::vector<std::string> targets;
  std::vector<std::string> unfrozen;  // Trained in full. All else is frozen.
};

// Whether the glob matches the tensor or a module above it.
bool glob_covers(const std::string& glob, const std::string& tensor);

// Selects the tensors that training does not change.
struct Freezing {
  // Shell patterns over the names of modules and tensors, in which * matches dots too. Children go with their module.
  std::vector<std::string> globs;
  bool batch_norms = false;
  // If set, no running statistic changes, though norms that are not frozen still normalise by their batch.
  bool statistics = false;
  std::optional<Lora> lora;

  // Whether a glob matches the tensor or a module above it, or LoRA freezes it.
  bool covers(const std::string& tensor) const;
  // Whether LoRA targets the tensor, which the globs neither freeze nor unfreeze.
  bool adapts(const std::string& tensor) const;

  // Refuses a glob that covers none of `tensors`, and suggests the nearest name.
  void check_against(const std::vector<std::string>& tensors) const;
};

}  // namespace traind
