#include "engine/data/volumes/patch_filters.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace traind {
namespace {

// The shares of all patches that get each change, after nnU-Net. Half of the gamma corrections are inverted.
constexpr double kBlurProbability = 0.1;
constexpr double kLowResolutionProbability = 0.125;
constexpr double kContrastProbability = 0.15;
constexpr double kGammaProbability = 0.3;

// The lines that are filtered side by side.
constexpr int64_t kLanes = 16;
// A gamma curve is made of this many straight pieces.
constexpr int kGammaPieces = 1024;

struct Statistics {
  Statistics(std::span<const float> values, int64_t channel, int64_t channels)
      : least(values[channel]), most(values[channel]) {
    const double origin = values[channel];
    double sum = 0;
    double squares = 0;
    for (size_t i = channel; i < values.size(); i += channels) {
      least = std::min(least, values[i]);
      most = std::max(most, values[i]);
      sum += values[i] - origin;
      squares += (values[i] - origin) * (values[i] - origin);
    }
    const int64_t count = std::ssize(values) / channels;
    mean = origin + sum / count;
    deviation = std::sqrt(std::max((squares - sum * sum / count) / count, 0.0));
  }

  float least;
  float most;
  float mean = 0;
  float deviation = 0;
};

}  // namespace

PatchFilters::PatchFilters(std::span<float> values, const Extent& size, const FreeAxes& is_free,
                           std::vector<float>& scratch)
    : values_(values),
      size_(size),
      channels_(std::ssize(values) / voxels_in(size)),
      is_free_(is_free),
      scratch_(scratch) {}

int64_t PatchFilters::scratch_bytes(const Extent& size) {
  return kLanes * std::ranges::max(size) * int64_t{sizeof(float)};
}

void PatchFilters::augment(const PatchAugmentation& augmentation, Random& random) {
  const auto happens = [&](double strength, double probability) {
    return strength > 0 && random.uniform() < probability;
  };
  if (happens(augmentation.blur, kBlurProbability)) blur(random.uniform(0.5, 1) * augmentation.blur);
  if (happens(augmentation.low_resolution, kLowResolutionProbability)) {
    lower_resolution(1 - random.uniform(0, augmentation.low_resolution));
  }
  if (happens(augmentation.contrast, kContrastProbability)) {
    for (int64_t channel = 0; channel < channels_; ++channel) {
      scale_contrast(channel, 1 + random.uniform(-1, 1) * augmentation.contrast);
    }
  }
  if (happens(augmentation.gamma, kGammaProbability)) {
    const bool from_most = random.below(2) == 1;
    for (int64_t channel = 0; channel < channels_; ++channel) {
      correct_gamma(channel, std::pow(1 + augmentation.gamma, random.uniform(-1, 1)), from_most);
    }
  }
}

// for_each_tap(position, add) calls add(old position, weight) for each term of the new value at `position`.
template <typename Taps>
void PatchFilters::filter(int axis, const Taps& for_each_tap) {
  const int64_t side = size_[axis];
  const int64_t stride = std::accumulate(size_.begin() + axis + 1, size_.end(), channels_, std::multiplies());
  const int64_t lines = std::ssize(values_) / side;
  scratch_.resize(std::max(std::ssize(scratch_), kLanes * side));
  for (int64_t first = 0; first < lines; first += kLanes) {
    std::array<float*, kLanes> starts{};
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const int64_t line = std::min(first + lane, lines - 1);  // Spare lanes repeat the last line.
      starts[lane] = &values_[line / stride * side * stride + line % stride];
    }
    for (int64_t position = 0; position < side; ++position) {
      for (int64_t lane = 0; lane < kLanes; ++lane)
        scratch_[position * kLanes + lane] = starts[lane][position * stride];
    }
    for (int64_t position = 0; position < side; ++position) {
      std::array<float, kLanes> sums{};
      for_each_tap(position, [&](int64_t from, float weight) {
        for (int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += weight * scratch_[from * kLanes + lane];
      });
      for (int64_t lane = 0; lane < kLanes; ++lane) starts[lane][position * stride] = sums[lane];
    }
  }
}

void PatchFilters::blur(double deviation) {
  const int64_t radius = std::lround(3 * deviation);
  if (radius == 0) return;
  std::vector<float> weights(2 * radius + 1);
  for (int64_t i = -radius; i <= radius; ++i) weights[i + radius] = std::exp(-0.5 * i * i / (deviation * deviation));
  const float total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (float& weight : weights) weight /= total;
  for (int axis = 0; axis < 3; ++axis) {
    if (!is_free_[axis]) continue;
    filter(axis, [&, last = size_[axis] - 1](int64_t position, const auto& add) {
      for (int64_t i = -radius; i <= radius; ++i) add(std::clamp<int64_t>(position + i, 0, last), weights[i + radius]);
    });
  }
}

void PatchFilters::lower_resolution(double share) {
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t kept = std::max<int64_t>(std::lround(share * size_[axis]), 1);
    if (!is_free_[axis] || kept == size_[axis]) continue;
    const double step = 1.0 * size_[axis] / kept;
    const auto nearest_to = [&](int64_t coarse) { return static_cast<int64_t>((coarse + 0.5) * step); };
    filter(axis, [&](int64_t position, const auto& add) {
      const double place = std::clamp<double>((position + 0.5) / step - 0.5, 0, kept - 1);
      const auto before = static_cast<int64_t>(place);
      add(nearest_to(before), 1 - (place - before));
      add(nearest_to(std::min(before + 1, kept - 1)), place - before);
    });
  }
}

void PatchFilters::scale_contrast(int64_t channel, double factor) {
  const Statistics old(values_, channel, channels_);
  const float gain = factor;
  for (size_t i = channel; i < values_.size(); i += channels_) {
    values_[i] = std::min(std::max(old.mean + gain * (values_[i] - old.mean), old.least), old.most);
  }
}

void PatchFilters::correct_gamma(int64_t channel, double exponent, bool from_most) {
  const Statistics old(values_, channel, channels_);
  const float range = old.most - old.least;
  const float pieces_per_unit = kGammaPieces / range;
  if (!std::isnormal(pieces_per_unit)) return;
  std::array<float, kGammaPieces + 1> curve{};
  for (int i = 0; i <= kGammaPieces; ++i) {
    const float height = std::pow(static_cast<float>(i) / kGammaPieces, static_cast<float>(exponent));
    curve[from_most ? kGammaPieces - i : i] = from_most ? 1 - height : height;
  }
  for (size_t i = channel; i < values_.size(); i += channels_) {
    const float place = (values_[i] - old.least) * pieces_per_unit;
    const int piece = std::min(static_cast<int>(place), kGammaPieces - 1);
    values_[i] = curve[piece] + (place - piece) * (curve[piece + 1] - curve[piece]);
  }
  const Statistics curved(values_, channel, channels_);
  const float gain = old.deviation / curved.deviation;
  for (size_t i = channel; i < values_.size(); i += channels_)
    values_[i] = old.mean + gain * (values_[i] - curved.mean);
}

}  // namespace traind
