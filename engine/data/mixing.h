#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "engine/data/transform.h"

namespace traind {

// timm's Mixup in its "batch" mode: a group of samples is mixed with itself reversed, all in one way.
struct Mixing {
  // The alphas. 0 is none, and with both a group gets either with equal chance.
  double mixup = 0;
  double cutmix = 0;
  // The batches in a group. An epoch's last group may have fewer.
  int64_t batches = 1;
  // The length of the target that a label becomes: the model's outputs. Label smoothing is left to the loss.
  int64_t classes = 0;

  bool enabled() const { return mixup > 0 || cutmix > 0; }
};

// How one group is mixed.
class Mix {
 public:
  Mix(const Mixing& mixing, const Transform& transform, Random random);

  // Each of these mixes two partners into each other.
  void inputs(std::span<float> one, std::span<float> other) const;
  void targets(std::span<float> one, std::span<float> other) const;

 private:
  const Transform& transform_;
  // The share that a sample keeps of itself.
  float kept_;
  // Set for cutmix.
  std::optional<Box> box_;
};

}  // namespace traind
