#include "engine/data/bands.h"

#include <algorithm>

#include "engine/data/jpeg_kernels.h"

namespace traind {

BandLayout BandLayout::of(const Image::Header& header, int shrink) {
  return {.width = (header.width + shrink - 1) / shrink,
          .height = (header.height + shrink - 1) / shrink,
          .planes = shrink == 1 ? header.planes : Image::Planes::kNone,
          .pixel_bytes = header.pixel_bytes()};
}

int64_t BandLayout::pitch(int plane) const {
  if (is_packed()) return width * pixel_bytes;
  const int64_t pairs_of_units = (width - 1) / (2 * kBlockSide) / chroma_width() + 1;
  return pairs_of_units * 2 * kBlockSide * (plane == 0 ? chroma_width() : 1);
}

// Chroma is interpolated, so the window also needs the samples around it.
BandRows::BandRows(const BandLayout& layout, BandReader& reader, const Image::Window& window)
    : layout_(layout),
      reader_(reader),
      window_(window),
      next_row_(window.top),
      next_band_(std::max<int64_t>(window.top - (layout.chroma_height() - 1), 0) / layout.rows()),
      bands_(2 * layout.bytes() + kColourSlack),
      scratch_(layout.is_packed() ? 0 : window.width + 4 * kColourSlack),
      rgb_(layout.is_packed() ? 0 : 3 * (window.width + kColourSlack)) {}

const uint8_t* BandRows::band(int64_t index) {
  constexpr int64_t kMargin = 2;
  const auto place = [&](int64_t number) { return &bands_[number % 2 * layout_.bytes()]; };
  for (; next_band_ <= index; ++next_band_) {
    reader_.read(next_band_, std::max<int64_t>(window_.left - kMargin, 0),
                 std::min(window_.left + window_.width + kMargin, layout_.width), place(next_band_));
  }
  return place(index);
}

const uint8_t* BandRows::next_row() {
  const int64_t y = next_row_++;
  if (!layout_.is_packed()) return convert(y);
  return band(y / layout_.rows()) + y % layout_.rows() * layout_.pitch() + window_.left * layout_.pixel_bytes;
}

const uint8_t* BandRows::convert(int64_t y) {
  constexpr int64_t kSide = BandLayout::kBlockSide;
  const bool halves_rows = layout_.chroma_height() == 2;
  const int64_t near = halves_rows ? y / 2 : y;
  const int64_t far = halves_rows ? std::clamp<int64_t>(near + (y % 2 == 0 ? -1 : 1), 0, (layout_.height - 1) / 2) : y;
  const uint8_t* const own = band(near / kSide);
  const uint8_t* const other = band(far / kSide);
  const auto chroma = [&](int plane) {
    const int64_t start = layout_.plane_offset(plane);
    const int64_t pitch = layout_.pitch(plane);
    return ChromaRows{own + start + near % kSide * pitch, other + start + far % kSide * pitch};
  };
  const int64_t left = window_.left / 2 * 2;
  convert_row({.planes = layout_.planes,
               .luma = own + (y & (layout_.rows() - 1)) * layout_.pitch(),
               .blue = chroma(1),
               .red = chroma(2),
               .width = layout_.width},
              left, window_.left + window_.width, scratch_.data(), rgb_.data());
  return &rgb_[3 * (window_.left - left)];
}

}  // namespace traind
