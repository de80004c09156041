#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "engine/data/image.h"
#include "engine/data/transform.h"

namespace traind {

// The value of one sample of an image's row, which are counted over all bands. A byte is taken as unsigned.
inline int32_t sample_at(const Image::Header& header, const uint8_t* row, int64_t index) {
  if (header.bits == 8) return row[index];
  uint16_t bits = 0;
  std::memcpy(&bits, row + 2 * index, sizeof bits);
  return header.is_signed ? static_cast<int16_t>(bits) : bits;
}

// From 0 for transparent to 255.
inline int opacity_at(const Image::Header& header, const uint8_t* row, int64_t x) {
  if (header.alpha == Image::Alpha::kNone) return UINT8_MAX;
  return static_cast<uint16_t>(sample_at(header, row, x * header.bands() + header.channels)) >> (header.bits - 8);
}

// Turns an image's rows into bytes of RGB.
class RowConverter {
 public:
  // Throws kDataLoss if `decoding` cannot show all that the image holds.
  static void check(const Image::Header& header, const Decoding& decoding);

  RowConverter(const Image::Header& header, const Decoding& decoding, int64_t columns);

  // Valid until the next call, and for as long as `row` is.
  std::span<const uint8_t> to_rgb(const uint8_t* row);

 private:
  int shade_of(int32_t sample) const;

  Image::Header header_;
  std::optional<uint8_t> background_;
  int32_t black_ = 0;
  double scale_ = 1;
  size_t bytes_;
  // Empty if the rows are RGB as they are.
  std::vector<uint8_t> rgb_;
};

}  // namespace traind
