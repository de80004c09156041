#include "engine/data/row_converter.h"

#include <algorithm>

#include "base/error.h"

namespace traind {

void RowConverter::check(const Image::Header& header, const Decoding& decoding) {
  if (!decoding.background) return;
  if (header.other_bands > 0) {
    fail(ErrorCode::kDataLoss,
         "it has {} bands, and only grey or RGB, with alpha, can be read; save the set as npy, or set data.alpha to "
         "\"drop\" to use the first {} alone",
         header.bands() + header.other_bands, header.channels);
  }
  if (header.has_other_pages) {
    fail(ErrorCode::kDataLoss,
         "it has several pages of one size, which may be bands; save the set as npy, or set data.alpha to \"drop\" to "
         "use the first page alone");
  }
}

RowConverter::RowConverter(const Image::Header& header, const Decoding& decoding, int64_t columns)
    : header_(header), background_(decoding.background), bytes_(3 * columns) {
  check(header, decoding);
  if (header.bits > 8 || header.is_signed || header.bands() != 3) rgb_.resize(bytes_);
  constexpr PixelRange kUnsigned{0, UINT16_MAX};
  // This range reads the bits as they are, whatever their sign.
  if (decoding.range == kUnsigned) header_.is_signed = false;
  const auto [black, white] = decoding.range.value_or(header_.is_signed ? PixelRange{INT16_MIN, INT16_MAX} : kUnsigned);
  black_ = black;
  scale_ = 256.0 / (white - black);  // Over a type's whole range, this gives the high byte.
}

int RowConverter::shade_of(int32_t sample) const {
  if (header_.bits == 8) return header_.is_signed ? sample ^ 0x80 : sample;
  return static_cast<int>(std::clamp((sample - black_) * scale_, 0.0, 255.0));
}

std::span<const uint8_t> RowConverter::to_rgb(const uint8_t* row) {
  if (rgb_.empty()) return {row, bytes_};
  if (header_.bits == 8 && !header_.is_signed && header_.bands() == 1) {
    for (size_t i = 0; i < bytes_; i += 3) std::fill_n(&rgb_[i], 3, *row++);
    return rgb_;
  }
  const Image::Header header = header_;  // A copy cannot alias the bytes that are written.
  const int step = header.channels / 3;
  for (int64_t x = 0; x < std::ssize(rgb_) / 3; ++x) {
    const int opacity = background_ ? opacity_at(header, row, x) : 255;
    const int weight = header.alpha == Image::Alpha::kPremultiplied ? 255 : opacity;
    const int behind = background_.value_or(0) * (255 - opacity) + 127;
    for (int channel = 0; channel < 3; ++channel) {
      const int shade = shade_of(sample_at(header, row, x * header.bands() + channel * step));
      rgb_[3 * x + channel] = std::min((shade * weight + behind) / 255, 255);
    }
  }
  return rgb_;
}

}  // namespace traind
