#include "engine/data/renderer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace traind {
namespace {

// The decoder's cheap shrinking is a poorer filter, so ours is left at least this factor.
constexpr double kLeastFilteredScale = 2;

// How stored pixels become upright: mirrored along their own axes, then transposed.
struct Orientation {
  bool mirror_x;
  bool mirror_y;
  bool transposed;
};

constexpr std::array<Orientation, 8> kExifOrientations{{{false, false, false},
                                                        {true, false, false},
                                                        {true, true, false},
                                                        {false, true, false},
                                                        {false, false, true},
                                                        {false, true, true},
                                                        {true, true, true},
                                                        {true, false, true}}};

float kernel(Interpolation interpolation, float x) {
  x = std::abs(x);
  if (interpolation == Interpolation::kBilinear) return std::max(1 - x, 0.0F);
  if (x < 1) return (1.5F * x - 2.5F) * x * x + 1;
  return x < 2 ? ((2.5F - 0.5F * x) * x - 4) * x + 2 : 0;
}

template <typename Pixel>
Pixel clamped(Pixel pixel) {
  constexpr Pixel kBlack{};
  constexpr Pixel kWhite = kBlack + 255;
  pixel = pixel > kBlack ? pixel : kBlack;
  return pixel < kWhite ? pixel : kWhite;
}

}  // namespace

void Renderer::Filter::prepare(Interpolation interpolation, Interval crop, int64_t inputs, int64_t outputs) {
  const double scale = crop.length / outputs;
  const double spread = std::max(scale, 1.0);
  const double support = spread * (interpolation == Interpolation::kBilinear ? 1 : 2);
  pitch = 2 * std::lround(std::ceil(support)) + 1;
  taps.resize(outputs);
  weights.resize(outputs * pitch);
  for (int64_t output = 0; output < outputs; ++output) {
    const double centre = crop.start + (output + 0.5) * scale;
    const int64_t first = std::clamp<int64_t>(std::lround(centre - support), 0, inputs - 1);
    const int64_t end = std::clamp<int64_t>(std::lround(centre + support), first + 1, inputs);
    taps[output] = {static_cast<int32_t>(first), static_cast<int32_t>(end - first)};
    const std::span own(&weights[output * pitch], end - first);
    float total = 0;
    for (int64_t tap = 0; tap < end - first; ++tap) {
      total += own[tap] = kernel(interpolation, (first + tap + 0.5 - centre) / spread);
    }
    for (float& weight : own) weight /= total;
  }
}

Renderer::Renderer(const Transform& transform) : transform_(transform), sums_(transform.height * transform.width) {}

int64_t Renderer::bytes(const Transform& transform) {
  return (transform.height + 8) * (transform.width + 8) * sizeof(Pixel);
}

int64_t Renderer::bytes(const Picture::Header& header) {
  constexpr int64_t kDecoderTables = 256 << 10;
  // The filters, our row, and the three rows of blocks that libjpeg may keep.
  constexpr int64_t kPerColumn = 256;
  return kDecoderTables + kPerColumn * std::max(header.width, header.height) + header.buffer_bytes;
}

void Renderer::render(Picture& picture, Random& random, std::span<uint8_t> out) {
  const Picture::Header& header = picture.header();
  auto [mirror_x, mirror_y, transposed] = kExifOrientations[header.orientation - 1];
  Crop crop = transposed ? choose_crop(transform_, header.height, header.width, random)
                         : choose_crop(transform_, header.width, header.height, random);
  int64_t width = transform_.width;
  int64_t height = transform_.height;
  if (transposed) {
    std::swap(crop.x, crop.y);
    std::swap(width, height);
  }

  int shrink = header.most_shrink;
  const double scale = std::min(crop.x.length / width, crop.y.length / height);
  while (shrink > 1 && scale / shrink < kLeastFilteredScale) shrink /= 2;
  const auto prepare = [&](Filter& filter, Interval part, bool mirrored, int64_t stored, int64_t outputs) {
    const double start = mirrored ? stored - part.start - part.length : part.start;
    filter.prepare(transform_.interpolation, {start / shrink, part.length / shrink}, (stored + shrink - 1) / shrink,
                   outputs);
  };
  prepare(across_, crop.x, mirror_x, header.width, width);
  prepare(down_, crop.y, mirror_y, header.height, height);
  resample(picture, shrink);

  (transposed ? mirror_y : mirror_x) ^= random.uniform() < transform_.flip;
  store(transposed, mirror_x, mirror_y, out);
}

void Renderer::resample(Picture& picture, int shrink) {
  const int64_t width = std::ssize(across_.taps);
  const int64_t height = std::ssize(down_.taps);
  source_row_.resize(across_.end() - across_.begin());
  narrow_row_.resize(width);
  std::ranges::fill(sums_, Pixel{});

  picture.start({.shrink = shrink, .left = across_.begin(), .width = std::ssize(source_row_), .top = down_.begin()});
  int64_t unfinished = 0;
  for (int64_t y = down_.begin(); y < down_.end(); ++y) {
    resample_row(picture.next_row(), picture.header().channels);
    while (down_.taps[unfinished].first + down_.taps[unfinished].count <= y) ++unfinished;
    for (int64_t output = unfinished; output < height && down_.taps[output].first <= y; ++output) {
      const float weight = down_.weights[output * down_.pitch + y - down_.taps[output].first];
      Pixel* sums = &sums_[output * width];
      for (const Pixel pixel : narrow_row_) *sums++ += weight * pixel;
    }
  }
  picture.finish();
}

void Renderer::resample_row(const uint8_t* row, int channels) {
  using Integers = int32_t __attribute__((vector_size(16)));
  const int next = channels == 1 ? 0 : 1;
  for (Pixel& pixel : source_row_) {
    pixel = __builtin_convertvector((Integers{row[0], row[next], row[2 * next]}), Pixel);
    row += channels;
  }
  const int64_t left = across_.begin();
  const float* weights = across_.weights.data();
  Pixel* narrow = narrow_row_.data();
  for (const auto [first, count] : across_.taps) {
    const Pixel* source = &source_row_[first - left];
    Pixel sum{};
    for (int32_t tap = 0; tap < count; ++tap) sum += weights[tap] * source[tap];
    *narrow++ = clamped(sum);  // Pillow keeps bytes between its two passes.
    weights += across_.pitch;
  }
}

void Renderer::store(bool transposed, bool mirror_x, bool mirror_y, std::span<uint8_t> out) const {
  const int64_t width = std::ssize(across_.taps);
  const int64_t height = std::ssize(down_.taps);
  const int64_t channels = transform_.channels;
  const int64_t x_stride = channels * (transposed ? height : 1);
  const int64_t y_stride = channels * (transposed ? 1 : width);
  const Pixel* sum = sums_.data();
  for (int64_t y = 0; y < height; ++y) {
    uint8_t* row = &out[(mirror_y ? height - 1 - y : y) * y_stride];
    for (int64_t x = 0; x < width; ++x) {
      uint8_t* to = row + (mirror_x ? width - 1 - x : x) * x_stride;
      const Pixel pixel = clamped(*sum++) + 0.5F;
      if (channels == 1) {
        *to = static_cast<uint8_t>(0.299F * pixel[0] + 0.587F * pixel[1] + 0.114F * pixel[2]);
      } else {
        for (int channel = 0; channel < 3; ++channel) to[channel] = static_cast<uint8_t>(pixel[channel]);
      }
    }
  }
}

}  // namespace traind
