#include "engine/data/volumes/prepared_case.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>

#include "engine/data/volumes/preprocess.h"

namespace traind {
namespace {

template <typename T>
BoxTarget<T> target_for(const Patch& patch, T* first, int64_t channels) {
  return {first, {patch.size[1] * patch.size[2] * channels, patch.size[2] * channels, channels}};
}

}  // namespace

PreparedImage::PreparedImage(File array) : volume_(std::move(array)), channels_(layout().channels) {}

PreparedImage::PreparedImage(const File& preprocessed, const Preprocessing& preprocessing)
    : volume_(preprocessed.share(), /*is_prepared=*/true) {
  for (auto [mean, deviation] : read_moments(preprocessed, layout().channels)) {
    const int64_t channel = std::ssize(channels_);
    if (preprocessing.is_fixed(channel)) {
      mean = preprocessing.mean[channel % preprocessing.mean.size()];
      deviation = preprocessing.deviation[channel % preprocessing.deviation.size()];
    }
    const std::optional<Bounds> clip = preprocessing.clip_of(channel);
    const double missing = clip ? ((*clip)[0] - mean) / deviation : 0;
    channels_.push_back({static_cast<float>(mean), static_cast<float>(1 / deviation), static_cast<float>(missing)});
    if (clip) std::tie(channels_.back().low, channels_.back().high) = std::pair((*clip)[0], (*clip)[1]);
  }
}

void PreparedImage::read(const Patch& patch, std::span<float> to, std::vector<float>& scratch) const {
  std::ranges::fill(to, std::numeric_limits<float>::quiet_NaN());
  const int64_t channels = std::ssize(channels_);
  for (int64_t c = 0; c < channels; ++c) {
    volume_.read_box(c, patch.start, patch.size, target_for(patch, &to[c], channels), scratch);
    const auto [mean, scale, missing, low, high] = channels_[c];
    if (const float white = white_of(volume_.sample_type()); white != 1) {
      for (size_t i = c; i < to.size(); i += channels) to[i] = std::clamp(to[i] / white, low, high);
    }
    for (size_t i = c; i < to.size(); i += channels) to[i] = std::isfinite(to[i]) ? (to[i] - mean) * scale : missing;
  }
}

void PreparedCase::read_labels(const Patch& patch, std::span<uint8_t> to, std::vector<float>& scratch) const {
  std::ranges::fill(to, 0);
  labels.read_box(0, patch.start, patch.size, target_for(patch, to.data(), 1), scratch);
}

}  // namespace traind
