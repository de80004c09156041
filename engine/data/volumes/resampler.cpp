#include "engine/data/volumes/resampler.h"

#include <algorithm>
#include <cmath>

namespace traind {
namespace {

float between(float low, float high, float weight) {
  const float blend = low + weight * (high - low);
  const float nearer = weight < 0.5F ? low : high;
  return std::isnan(blend) ? nearer : blend;
}

void blend(const float* low, const float* high, float weight, std::span<float> to) {
  for (size_t i = 0; i < to.size(); ++i) to[i] = between(low[i], high[i], weight);
}

}  // namespace

Resampler::Resampler(const Extent& from, const Extent& to, int64_t channels, Method method)
    : from_(from), to_(to), channels_(channels), method_(method) {
  if (from == to) return;
  column_taps_.resize(to[2]);
  for (int64_t column = 0; column < to[2]; ++column) column_taps_[column] = tap(2, column);
  row_.resize(from[2] * channels);
  for (auto* plane : {&earlier_, &latest_, &blended_}) plane->resize(to[1] * to[2] * channels);
}

int64_t Resampler::bytes(const Extent& from, const Extent& to, int64_t channels) {
  if (from == to) return 0;
  return (3 * to[1] * to[2] + from[2]) * channels * int64_t{sizeof(float)} + to[2] * int64_t{sizeof(Tap)};
}

Resampler::Tap Resampler::tap(int axis, int64_t position) const {
  const double centre = (position + 0.5) * from_[axis] / to_[axis];
  const double at = std::clamp(method_ == Method::kNearest ? std::floor(centre) : centre - 0.5, 0.0, from_[axis] - 1.0);
  const auto low = static_cast<int32_t>(at);
  return {low, static_cast<int32_t>(std::ceil(at)), static_cast<float>(at - low)};
}

void Resampler::resize_plane(std::span<const float> plane, std::span<float> resized) {
  float* to = resized.data();
  for (int64_t row = 0; row < to_[1]; ++row) {
    const Tap rows = tap(1, row);
    blend(&plane[rows.low * row_.size()], &plane[rows.high * row_.size()], rows.weight, row_);
    for (const Tap& columns : column_taps_) {
      for (int64_t c = 0; c < channels_; ++c) {
        *to++ = between(row_[columns.low * channels_ + c], row_[columns.high * channels_ + c], columns.weight);
      }
    }
  }
}

void Resampler::push(std::span<float> plane, const PlaneSink& sink) {
  if (from_ == to_) {
    sink(plane);
    return;
  }
  if (made_ < to_[0] && tap(0, made_).low <= pushed_) {
    earlier_.swap(latest_);
    resize_plane(plane, latest_);
  }
  for (; made_ < to_[0] && tap(0, made_).high == pushed_; ++made_) {
    const Tap planes = tap(0, made_);
    blend((planes.low == pushed_ ? latest_ : earlier_).data(), latest_.data(), planes.weight, blended_);
    sink(blended_);
  }
  if (++pushed_ == from_[0]) pushed_ = made_ = 0;
}

}  // namespace traind
