#include "engine/data/dataset.h"

#include <algorithm>
#include <cmath>

namespace traind {

Subset::Subset(std::shared_ptr<const Dataset> dataset, std::vector<int32_t> indices)
    : dataset_(std::move(dataset)), indices_(std::make_shared<const std::vector<int32_t>>(std::move(indices))) {}

Subset::Split Subset::split(const std::shared_ptr<const Dataset>& dataset, double fraction, uint64_t seed) {
  const int64_t samples = dataset->info().samples;
  const int64_t wanted = std::clamp<int64_t>(std::llround(samples * fraction), 1, samples);
  std::vector<int32_t> kept;
  std::vector<int32_t> held_out;
  kept.reserve(samples - wanted);
  held_out.reserve(wanted);
  // Selection sampling: every subset of that size is equally likely, and both parts stay in order.
  Random random({seed});
  for (int32_t index = 0; index < samples; ++index) {
    (random.below(samples - index) < wanted - std::ssize(held_out) ? held_out : kept).push_back(index);
  }
  return {{dataset, std::move(kept)}, {dataset, std::move(held_out)}};
}

void store_label(int32_t label, std::span<std::byte> target) { view_as<int32_t>(target).front() = label; }

}  // namespace traind
