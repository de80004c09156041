#include "engine/data/masks/upright_rows.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "engine/data/volumes/volume_file.h"

namespace traind {
namespace {

constexpr int64_t kMostBytesToKeep = 16 << 20;
// What a decoder holds beside its header's buffer_bytes. A JPEG's takes the most rows.
constexpr int64_t kDecoderBytes = 256 << 10;
constexpr int64_t kDecoderRows = 48;

template <typename T>
double sample_of(const uint8_t* row, int64_t index) {
  T value;
  std::memcpy(&value, row + index * int64_t{sizeof value}, sizeof value);
  return static_cast<double>(value);
}

}  // namespace

UprightRows::UprightRows(const File& file, Image::Use use)
    : file_(file.share()),
      use_(use),
      image_(open_image(file.share(), use)),
      header_(image_->header()),
      palette_(image_->palette()),
      is_held_(header_.orientation != 1) {
  if (header_.other_bands == 0 && !header_.has_other_pages) return;
  refuse(
      "{} has {}, and only grey or RGB, with alpha, can be read; save each channel as a file of its own, named "
      "NAME_0000, NAME_0001 and so on, or a stack of slices as a volume",
      file.path().string(),
      header_.has_other_pages ? "several pages" : fmt::format("{} bands", header_.bands() + header_.other_bands));
}

void UprightRows::expect_passes() { is_held_ = is_held_ || row_bytes() * header_.height <= kMostBytesToKeep; }

int64_t UprightRows::bytes() const {
  return kDecoderBytes + header_.buffer_bytes + row_bytes() * (kDecoderRows + (is_held_ ? header_.height : 1)) +
         width() * header_.pixel_bytes();
}

const uint8_t* UprightRows::decode_row() {
  if (!image_) {
    image_ = open_image(file_.share(), use_);
    const Image::Header& now = image_->header();
    if (now.width != header_.width || now.height != header_.height || now.pixel_bytes() != header_.pixel_bytes()) {
      fail(ErrorCode::kFailedPrecondition, "{} has changed while it was read", file_.path().string());
    }
  }
  if (decoded_ == 0) {
    image_->start({.width = header_.width, .height = header_.height, .drops_alpha = use_ == Image::Use::kLabels});
  }
  const uint8_t* row = image_->next_row();
  if (++decoded_ < header_.height) return row;
  upright_.assign(row, row + row_bytes());  // It must outlive the decoder.
  image_->finish();
  image_.reset();
  decoded_ = 0;
  return upright_.data();
}

const uint8_t* UprightRows::next() {
  if (!is_held_) return decode_row();
  if (stored_.empty()) {
    stored_.resize(row_bytes() * header_.height);
    for (int64_t y = 0; y < header_.height; ++y) std::copy_n(decode_row(), row_bytes(), &stored_[y * row_bytes()]);
  }
  const int64_t y = given_++ % height();
  const int orientation = header_.orientation;
  if (orientation == 1) return &stored_[y * row_bytes()];

  const int64_t pixel = header_.pixel_bytes();
  const bool flips_columns = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool flips_rows = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const int64_t first = (flips_columns ? row_bytes() - pixel : 0) + (flips_rows ? header_.height - 1 : 0) * row_bytes();
  int64_t across = flips_columns ? -pixel : pixel;
  int64_t down = flips_rows ? -row_bytes() : row_bytes();
  if (is_transposed()) std::swap(across, down);
  upright_.resize(width() * pixel);
  for (int64_t x = 0; x < width(); ++x)
    std::copy_n(&stored_[first + y * down + x * across], pixel, &upright_[x * pixel]);
  return upright_.data();
}

double UprightRows::sample(const uint8_t* row, int64_t index) const {
  if (header_.is_float) return header_.bits == 32 ? sample_of<float>(row, index) : sample_of<double>(row, index);
  switch (header_.bits) {
    case 8: return header_.is_signed ? sample_of<int8_t>(row, index) : row[index];
    case 16: return header_.is_signed ? sample_of<int16_t>(row, index) : sample_of<uint16_t>(row, index);
    case 32: return header_.is_signed ? sample_of<int32_t>(row, index) : sample_of<uint32_t>(row, index);
    default: return header_.is_signed ? sample_of<int64_t>(row, index) : sample_of<uint64_t>(row, index);
  }
}

}  // namespace traind
