#include "engine/data/renderer.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "engine/data/augment.h"
#include "engine/data/resample.h"
#include "engine/data/row_converter.h"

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

// Calls take(y, row) with each row of the result, in RGB.
template <typename Take>
void resample(Image& image, const Decoding& decoding, int shrink, const Filter& across, const Filter& down, Take take) {
  const int64_t columns = across.end - across.begin;
  const int64_t bytes = 3 * across.outputs();
  const int64_t pitch = bytes + kRowSlack;
  RowConverter converter(image.header(), decoding, columns);
  RowResampler resampler(across);
  // The latest rows, already narrowed. `rows` goes round the ring twice, so that any run of them is in one piece.
  std::vector<uint8_t> ring(down.taps * pitch);
  std::vector<uint8_t*> rows(2 * down.taps);
  for (int64_t row = 0; row < std::ssize(rows); ++row) rows[row] = &ring[row % down.taps * pitch];
  std::vector<uint8_t> result(pitch);

  image.start({.shrink = shrink,
               .left = across.begin,
               .width = columns,
               .top = down.begin,
               .height = down.end - down.begin,
               .drops_alpha = !decoding.background});
  int64_t read = 0;
  for (int64_t y = 0; y < down.outputs(); ++y) {
    for (; read < down.firsts[y] + down.counts[y]; ++read) {
      resampler.resample(converter.to_rgb(image.next_row()), rows[read % down.taps]);
    }
    resample_down(down, y, &rows[down.firsts[y] % down.taps], bytes, result.data());
    take(y, std::span(result).first(bytes));
  }
  image.finish();
}

// Writes a row of RGB as pixels of 1 or 3 channels that start `stride` apart.
void store(std::span<const uint8_t> row, int64_t channels, int64_t stride, uint8_t* to) {
  if (channels == 3 && stride == 3) {
    std::memcpy(to, row.data(), row.size());
    return;
  }
  for (size_t i = 0; i < row.size(); i += 3, to += stride) {
    if (channels == 1) {
      *to = luminance(&row[i]);
    } else {
      std::copy_n(&row[i], 3, to);
    }
  }
}

template <int Channels>
void mirror_rows(std::span<uint8_t> pixels, int64_t width) {
  for (size_t start = 0; start < pixels.size(); start += width * Channels) {
    for (uint8_t *low = &pixels[start], *high = low + (width - 1) * Channels; low < high;
         low += Channels, high -= Channels) {
      for (int channel = 0; channel < Channels; ++channel) std::swap(low[channel], high[channel]);
    }
  }
}

}  // namespace

int64_t Renderer::bytes(const Transform& transform) {
  constexpr int64_t kPerOutput = 192;  // The filters' and the ring's least size.
  return kPerOutput * std::max(transform.height, transform.width) + RandAugment::bytes(transform);
}

int64_t Renderer::bytes(const Image::Header& header) {
  constexpr int64_t kDecoderTables = 256 << 10;
  // The filters, our rows, and the three rows of blocks that libjpeg may keep.
  constexpr int64_t kPerColumn = 256;
  return kDecoderTables + kPerColumn * std::max(header.width, header.height) + header.buffer_bytes;
}

// The ring holds the rows that four of the result's span, each at the result's width.
int64_t Renderer::squashing_bytes(const Transform& transform, int64_t longest_side) {
  if (transform.crop_mode != CropMode::kSquash) return 0;
  const auto [shorter, longer] = std::minmax(transform.height, transform.width);
  return 4 * longest_side * 3 * longer / shorter;
}

int Renderer::shrink_for(double scale, int most_shrink) {
  int shrink = most_shrink;
  while (shrink > 1 && scale / shrink < kLeastFilteredScale) shrink /= 2;
  return shrink;
}

int Renderer::shrink_for(const Image::Header& header, const Crop& crop) const {
  return shrink_for(std::min(crop.x.length / transform_.width, crop.y.length / transform_.height), header.most_shrink);
}

int Renderer::shrink_for(const Image::Header& header, Random random) const {
  return shrink_for(header, choose_upright_crop(header, random));
}

Crop Renderer::choose_upright_crop(const Image::Header& header, Random& random) const {
  return kExifOrientations[header.orientation - 1].transposed
             ? choose_crop(transform_, header.height, header.width, random)
             : choose_crop(transform_, header.width, header.height, random);
}

void Renderer::render(Image& image, Random& random, std::span<uint8_t> out) {
  const Crop crop = choose_upright_crop(image.header(), random);
  resize(image, crop, random.uniform() < transform_.flip, out);
  augment(random, out);
}

void Renderer::crop_centre(Image& image, std::span<uint8_t> out) const {
  Random unused({0});
  resize(image, choose_upright_crop(image.header(), unused), /*flips=*/false, out);
}

void Renderer::flip_and_augment(Random& random, std::span<uint8_t> out) {
  if (random.uniform() < transform_.flip) {
    transform_.channels == 3 ? mirror_rows<3>(out, transform_.width) : mirror_rows<1>(out, transform_.width);
  }
  augment(random, out);
}

void Renderer::augment(Random& random, std::span<uint8_t> out) {
  rand_augment_.apply(random, out);
  jitter_pixels(transform_, random, out);
}

// Works in the image's stored orientation, and turns the result as it is stored.
void Renderer::resize(Image& image, Crop crop, bool flips, std::span<uint8_t> out) const {
  const Image::Header& header = image.header();
  const int shrink = shrink_for(header, crop);
  Orientation turn = kExifOrientations[header.orientation - 1];
  int64_t width = transform_.width;
  int64_t height = transform_.height;
  int64_t x_stride = transform_.channels;
  int64_t y_stride = transform_.channels * transform_.width;
  if (turn.transposed) {
    std::swap(crop.x, crop.y);
    std::swap(width, height);
    std::swap(x_stride, y_stride);
  }

  // A model is scored and served on centre crops, so those keep the finer arithmetic.
  const Arithmetic arithmetic = transform_.crop_scale ? Arithmetic::kFixedPoint : Arithmetic::kFloat;
  const auto filter = [&](Interval part, bool mirrored, int64_t stored, int64_t outputs) {
    const double start = mirrored ? stored - part.start - part.length : part.start;
    return Filter(transform_.interpolation, {start / shrink, part.length / shrink}, (stored + shrink - 1) / shrink,
                  outputs, arithmetic);
  };
  Filter across = filter(crop.x, turn.mirror_x, header.width, width);
  const Filter down = filter(crop.y, turn.mirror_y, header.height, height);

  (turn.transposed ? turn.mirror_y : turn.mirror_x) ^= flips;
  if (turn.mirror_x) across.reverse_outputs();
  resample(image, transform_.decoding, shrink, across, down, [&](int64_t y, std::span<const uint8_t> row) {
    store(row, transform_.channels, x_stride, &out[(turn.mirror_y ? height - 1 - y : y) * y_stride]);
  });
}

}  // namespace traind
