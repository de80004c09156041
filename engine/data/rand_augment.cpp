#include "engine/data/rand_augment.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "engine/data/augment.h"

namespace traind {
namespace {

constexpr int kLayers = 2;
constexpr double kMagnitudeDeviation = 0.5;
constexpr double kFullMagnitude = 10;

using Histogram = std::array<int64_t, 256>;
using Table = std::array<uint8_t, 256>;

template <typename Map>
Table table_of(Map map) {
  Table table{};
  for (int level = 0; level < 256; ++level) table[level] = std::clamp<int>(map(level), 0, 255);
  return table;
}

template <typename Map>
void map_levels(std::span<uint8_t> pixels, Map map) {
  const Table table = table_of(map);
  for (uint8_t& pixel : pixels) pixel = table[pixel];
}

// Maps each channel by a table that is made from its histogram and its darkest and lightest level.
void map_channels(std::span<uint8_t> pixels, int64_t channels, Table (*make)(const Histogram&, int, int)) {
  for (int64_t channel = 0; channel < channels; ++channel) {
    Histogram counts{};
    for (size_t i = channel; i < pixels.size(); i += channels) ++counts[pixels[i]];
    int darkest = 0;
    int lightest = 255;
    while (counts[darkest] == 0) ++darkest;
    while (counts[lightest] == 0) --lightest;
    if (darkest == lightest) continue;
    const Table table = make(counts, darkest, lightest);
    for (size_t i = channel; i < pixels.size(); i += channels) pixels[i] = table[pixels[i]];
  }
}

Table stretched(const Histogram& /*counts*/, int darkest, int lightest) {
  const double gain = 255.0 / (lightest - darkest);
  return table_of([&](int level) { return level * gain - darkest * gain; });
}

Table equalized(const Histogram& counts, int /*darkest*/, int lightest) {
  Histogram darker{};
  for (int level = 1; level < 256; ++level) darker[level] = darker[level - 1] + counts[level - 1];
  const int64_t step = darker[lightest] / 255;
  return table_of([&](int level) { return step == 0 ? level : (darker[level] + step / 2) / step; });
}

// A factor of 0 gives `plain`, 1 gives `level`, and more exaggerates their difference.
template <typename T>
T enhanced(T plain, T level, float factor) {
  return plain + factor * (level - plain);
}

void saturate(float factor, int64_t channels, std::span<uint8_t> pixels) {
  for (size_t i = 0; channels == 3 && i < pixels.size(); i += 3) {
    const float grey = luminance(&pixels[i]);
    for (uint8_t& level : pixels.subspan(i, 3)) level = std::clamp<int>(enhanced<float>(grey, level, factor), 0, 255);
  }
}

int mean_grey(std::span<const uint8_t> pixels, int64_t channels) {
  int64_t sum = 0;
  for (size_t i = 0; i < pixels.size(); i += channels) sum += channels == 3 ? luminance(&pixels[i]) : pixels[i];
  return std::lround(static_cast<double>(sum) * channels / pixels.size());
}

// The cubic through b and c that Pillow warps with. It is sharper than the one that it resizes with.
template <typename T>
T cubic(T a, T b, T c, T d, float t) {
  return b + t * (c - a + t * (2 * (a - b) + c - d + t * (b - a + d - c)));
}

}  // namespace

RandAugment::RandAugment(Transform transform)
    : transform_(std::move(transform)), original_(bytes(transform_) / sizeof(Pixel)) {}

int64_t RandAugment::bytes(const Transform& transform) {
  return transform.rand_augment > 0 ? transform.height * transform.width * sizeof(Pixel) : 0;
}

void RandAugment::apply(Random& random, std::span<uint8_t> pixels) {
  for (int layer = 0; transform_.rand_augment > 0 && layer < kLayers; ++layer) {
    if (random.below(2) == 0) continue;
    const auto op = static_cast<Op>(random.below(kOps));
    const double magnitude =
        std::clamp(transform_.rand_augment + kMagnitudeDeviation * random.normal(), 0.0, kFullMagnitude);
    apply(op, random.below(2) == 0 ? magnitude : -magnitude, pixels);
  }
}

void RandAugment::apply(Op op, double magnitude, std::span<uint8_t> pixels) {
  const int64_t channels = transform_.channels;
  const double amount = magnitude / kFullMagnitude;
  const auto up_to = [&](int most) { return static_cast<int>(std::abs(amount) * most); };
  const float factor = std::max(1 + 0.9 * amount, 0.1);
  switch (op) {
    case Op::kAutoContrast: return map_channels(pixels, channels, stretched);
    case Op::kEqualize: return map_channels(pixels, channels, equalized);
    case Op::kInvert: return map_levels(pixels, [](int level) { return 255 - level; });
    case Op::kRotate: return rotate(30 * amount, pixels);
    case Op::kPosterize: return map_levels(pixels, [&](int level) { return level & 0xf0 << up_to(4); });
    case Op::kSolarize:
      return map_levels(pixels, [&](int level) { return level < 256 - up_to(256) ? level : 255 - level; });
    case Op::kSolarizeAdd:
      return map_levels(pixels, [&](int level) { return level < 128 ? level + up_to(110) : level; });
    case Op::kColor: return saturate(factor, channels, pixels);
    case Op::kContrast:
      return map_levels(
          pixels, [&, mean = mean_grey(pixels, channels)](int level) { return enhanced<float>(mean, level, factor); });
    case Op::kBrightness: return map_levels(pixels, [&](int level) { return level * factor; });
    case Op::kSharpness: return sharpen(factor, pixels);
    case Op::kShearX: return warp({.xy = 0.3 * amount}, pixels);
    case Op::kShearY: return warp({.yx = 0.3 * amount}, pixels);
    case Op::kTranslateX: return warp({.x0 = 0.45 * amount * transform_.width}, pixels);
    case Op::kTranslateY: return warp({.y0 = 0.45 * amount * transform_.height}, pixels);
  }
}

void RandAugment::copy(std::span<const uint8_t> pixels) {
  using Integers = int32_t __attribute__((vector_size(16)));
  const int next = transform_.channels == 1 ? 0 : 1;
  const uint8_t* from = pixels.data();
  for (Pixel& pixel : original_) {
    pixel = __builtin_convertvector((Integers{from[0], from[next], from[2 * next]}), Pixel);
    from += transform_.channels;
  }
}

void RandAugment::store(Pixel pixel, uint8_t* to) const {
  pixel = pixel > 0 ? pixel : Pixel{};
  pixel = pixel < 255 ? pixel : Pixel{} + 255;
  to[0] = static_cast<uint8_t>(pixel[0]);
  if (transform_.channels == 1) return;
  to[1] = static_cast<uint8_t>(pixel[1]);
  to[2] = static_cast<uint8_t>(pixel[2]);
}

RandAugment::Pixel RandAugment::interpolate(double x, double y) const {
  // The pixel centre before the position. Counting whole half pixels spares a call to floor.
  const int64_t left = (static_cast<int64_t>(2 * x) + 1) / 2 - 1;
  const int64_t top = (static_cast<int64_t>(2 * y) + 1) / 2 - 1;
  const float across = x - 0.5 - left;
  const float down = y - 0.5 - top;
  const auto at = [&](int64_t dx, int64_t dy) {
    return original_[std::clamp<int64_t>(top + dy, 0, transform_.height - 1) * transform_.width +
                     std::clamp<int64_t>(left + dx, 0, transform_.width - 1)];
  };
  if (transform_.interpolation == Interpolation::kBilinear) {
    return enhanced(enhanced(at(0, 0), at(1, 0), across), enhanced(at(0, 1), at(1, 1), across), down);
  }
  const auto row = [&](int64_t dy) { return cubic(at(-1, dy), at(0, dy), at(1, dy), at(2, dy), across); };
  return down == 0 ? row(0) : cubic(row(-1), row(0), row(1), row(2), down);
}

// What comes into view is the mean colour.
void RandAugment::warp(const Affine& map, std::span<uint8_t> pixels) {
  copy(pixels);
  Pixel outside{};
  for (int channel = 0; channel < transform_.channels; ++channel) {
    outside[channel] = std::nearbyint(255 * transform_.mean_of(channel));
  }
  uint8_t* to = pixels.data();
  for (int64_t row = 0; row < transform_.height; ++row) {
    for (int64_t column = 0; column < transform_.width; ++column, to += transform_.channels) {
      const double x = map.xx * (column + 0.5) + map.xy * (row + 0.5) + map.x0;
      const double y = map.yx * (column + 0.5) + map.yy * (row + 0.5) + map.y0;
      const bool inside = x >= 0 && x < transform_.width && y >= 0 && y < transform_.height;
      store(inside ? interpolate(x, y) : outside, to);
    }
  }
}

// Anticlockwise, about the centre.
void RandAugment::rotate(double degrees, std::span<uint8_t> pixels) {
  const double cosine = std::cos(degrees * std::numbers::pi / 180);
  const double sine = std::sin(degrees * std::numbers::pi / 180);
  const double x = transform_.width / 2.0;
  const double y = transform_.height / 2.0;
  warp({cosine, -sine, x - cosine * x + sine * y, sine, cosine, y - sine * x - cosine * y}, pixels);
}

// Moves away from a smoothed copy. The border stays as it is.
void RandAugment::sharpen(float factor, std::span<uint8_t> pixels) {
  using Integers = int32_t __attribute__((vector_size(16)));
  copy(pixels);
  const int64_t width = transform_.width;
  for (int64_t row = 1; row < transform_.height - 1; ++row) {
    for (int64_t place = row * width + 1; place < (row + 1) * width - 1; ++place) {
      Pixel sum = 4 * original_[place];
      for (const int64_t middle : {place - width, place, place + width}) {
        sum += original_[middle - 1] + original_[middle] + original_[middle + 1];
      }
      const Pixel smooth = __builtin_convertvector(__builtin_convertvector(sum / 13 + 0.5F, Integers), Pixel);
      store(enhanced(smooth, original_[place], factor), &pixels[place * transform_.channels]);
    }
  }
}

}  // namespace traind
