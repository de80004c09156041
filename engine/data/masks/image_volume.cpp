#include "engine/data/masks/image_volume.h"

#include <algorithm>
#include <cmath>

#include "engine/data/masks/png_mask_writer.h"
#include "engine/data/masks/upright_rows.h"

namespace traind {
namespace {

bool is_grey(const UprightRows& rows) {
  const auto is_shade = [](uint32_t colour) { return colour >> 8 == (colour & UINT16_MAX); };
  return rows.header().channels == 1 || rows.header().is_bilevel ||
         (!rows.palette().empty() && std::ranges::all_of(rows.palette(), is_shade));
}

class ImageVolume final : public VolumeFile {
 public:
  ImageVolume(const File& file, int64_t channels) : rows_(file, Image::Use::kSamples) {
    const Image::Header& header = rows_.header();
    name_ = file.path().string();
    if (channels != 1 && channels != 3) channels = is_grey(rows_) ? 1 : 3;
    layout_ = {.extent = {rows_.height(), 1, rows_.width()}, .channels = channels};
    if (header.bits <= 16) sample_type_ = header.bits == 8 ? SampleType::kU8 : SampleType::kU16;
    white_ = white_of(sample_type_);
    if (header.is_signed && header.bits <= 16) black_ = -(white_ + 1) / 2;
    if (channels > 1) rows_.expect_passes();
  }

  int exif_orientation() const override { return rows_.header().orientation; }
  bool is_image() const override { return true; }
  int64_t bytes() const override { return rows_.bytes(); }

  void read_next(std::span<float> values) override {
    const int64_t width = rows_.width();
    while (!values.empty()) {
      const int64_t left = done_ % width;
      if (left == 0) row_ = rows_.next();
      const std::span run = values.first(std::min(std::ssize(values), width - left));
      convert(done_ / (width * rows_.height()), left, run);
      values = values.subspan(run.size());
      done_ += std::ssize(run);
    }
  }

  std::unique_ptr<MaskWriter> mask_writer(File to, const LabelMap& labels) const override {
    return make_png_mask_writer(std::move(to), rows_.width(), rows_.height(), labels);
  }
  int64_t mask_writer_bytes() const override { return png_mask_writer_bytes(rows_.width()); }

 private:
  void convert(int64_t channel, int64_t left, std::span<float> to) const {
    const Image::Header& header = rows_.header();
    const int64_t bands = header.bands();
    const int64_t band = channel % header.channels;
    const bool mixes = header.channels > layout_.channels;
    const bool has_alpha = header.alpha != Image::Alpha::kNone;
    if (header.bits == 8 && !header.is_signed && !mixes && !has_alpha) {
      for (int64_t x = 0; x < std::ssize(to); ++x) to[x] = row_[(left + x) * bands + band] / white_;
      return;
    }
    for (int64_t x = 0; x < std::ssize(to); ++x) {
      const auto at = [&](int64_t index) { return rows_.sample(row_, (left + x) * bands + index) - black_; };
      // ITU-R 601's weights, in a form that leaves a grey as it is.
      double value = mixes ? at(1) + 0.299 * (at(0) - at(1)) + 0.114 * (at(2) - at(1)) : at(band);
      if (has_alpha) {
        const double opacity = std::clamp(at(header.channels) / white_, 0.0, 1.0);
        value = value * (header.alpha == Image::Alpha::kStraight ? opacity : 1) + white_ * (1 - opacity);
      }
      if (sample_type_ != SampleType::kF32) value = std::min<double>(std::rint(value), white_);
      to[x] = static_cast<float>(value) / white_;
    }
  }

  UprightRows rows_;
  // The lowest sample, and the highest one's distance from it.
  float black_ = 0;
  float white_ = 1;
  const uint8_t* row_ = nullptr;
  int64_t done_ = 0;
};

}  // namespace

std::unique_ptr<VolumeFile> open_image_volume(const File& file, int64_t channels) {
  return std::make_unique<ImageVolume>(file, channels);
}

}  // namespace traind
