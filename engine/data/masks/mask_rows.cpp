#include "engine/data/masks/mask_rows.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace traind {
namespace {

constexpr Label kPaletteEntries = 256;

}  // namespace

int64_t MaskRows::bytes(int64_t width) {
  constexpr int64_t kCensusBytes = 1 << 20;
  return kCensusBytes + 2 * width * int64_t{sizeof(Label)};
}

MaskRows::MaskRows(const File& file)
    : name_(file.path().string()),
      rows_(file, Image::Use::kLabels),
      is_bilevel_(rows_.header().is_bilevel),
      labels_(rows_.width()) {
  // A BMP has no other way to store greys, or one bit a pixel.
  bool is_ramp = true;
  for (const uint32_t colour : rows_.palette()) {
    palette_.push_back(kColourLabel | static_cast<Label>(colour));
    is_ramp = is_ramp && as_number(palette_.back()) == std::ssize(palette_) - 1;
  }
  if (rows_.header().channels == 3 && std::ranges::is_permutation(palette_, std::array{as_colour(0), as_colour(255)})) {
    is_bilevel_ = true;
  }
  if (is_ramp || is_bilevel_) palette_.clear();
  while (!palette_.empty() && palette_.size() < kPaletteEntries) {
    palette_.push_back(as_colour(static_cast<Label>(palette_.size())));
  }
}

Label MaskRows::label_at(const uint8_t* row, int64_t x) {
  const Image::Header& header = rows_.header();
  const auto at = [&](int band) { return static_cast<float>(rows_.sample(row, x * header.bands() + band)); };
  if (header.alpha != Image::Alpha::kNone && at(header.channels) == 0) return kTransparentLabel;
  std::array samples{at(0), at(header.channels / 2), at(header.channels - 1)};
  round_labels(samples, name_);
  auto label = static_cast<Label>(samples[0]);
  if (samples[0] != samples[1] || samples[0] != samples[2]) {
    label = 0;
    const int shift = header.bits == 16 && std::ranges::max(samples) > UINT8_MAX ? 8 : 0;
    for (const float sample : samples) label = label << 8 | std::min(static_cast<int>(sample) >> shift, UINT8_MAX);
    label = as_number(label | kColourLabel);
  }
  if (palette_.empty() || header.channels == 1) return label;
  // The decoder has looked the colour up.
  return static_cast<Label>(std::ranges::find(palette_, as_colour(label)) - palette_.begin()) % kPaletteEntries;
}

std::span<const Label> MaskRows::next() {
  const uint8_t* row = rows_.next();
  const int64_t step = rows_.header().pixel_bytes();
  if (step == 1 && !rows_.header().is_signed) {
    std::copy_n(row, labels_.size(), labels_.begin());
    return labels_;
  }
  for (int64_t x = 0; x < std::ssize(labels_); ++x) {
    const bool repeats = x > 0 && std::memcmp(row + x * step, row + (x - 1) * step, step) == 0;
    labels_[x] = repeats ? labels_[x - 1] : label_at(row, x);
  }
  return labels_;
}

}  // namespace traind
