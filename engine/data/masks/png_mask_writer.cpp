#include "engine/data/masks/png_mask_writer.h"

#include <png.h>

#include <algorithm>
#include <array>
#include <new>
#include <vector>

#include "base/error.h"
#include "engine/data/dataset.h"

namespace traind {
namespace {

using Pixel = std::array<uint8_t, 4>;

// How classes are stored in a PNG.
struct Coding {
  int colour_type = PNG_COLOR_TYPE_GRAY;
  int bits = 8;
  int pixel_bytes = 1;
  std::array<Pixel, kMaxVoxelClasses> pixels{};
  std::vector<png_color> palette;
};

Pixel rgba_of(Label label) {
  if (label == kTransparentLabel) return {};
  const Label colour = as_colour(is_number_label(label) ? std::min<Label>(label, UINT8_MAX) : label);
  return {static_cast<uint8_t>(colour >> 16), static_cast<uint8_t>(colour >> 8), static_cast<uint8_t>(colour),
          UINT8_MAX};
}

std::optional<Coding> palette_coding(const LabelMap& map) {
  Coding coding{.colour_type = PNG_COLOR_TYPE_PALETTE};
  bool has_colours = false;
  for (size_t index = 0; index < map.classes.size(); ++index) {
    const std::vector<Label>& labels = map.classes[index].labels;
    const auto number = std::ranges::find_if(labels, is_number_label);
    if (number == labels.end() || plain_label(*number) > UINT8_MAX) return std::nullopt;
    const auto entry = static_cast<uint8_t>(*number);
    const auto colour = std::ranges::find_if(labels, is_colour_label);
    has_colours = has_colours || colour != labels.end();
    const Pixel shown = rgba_of(plain_label(colour != labels.end() ? *colour : *number));
    coding.palette.resize(std::max<size_t>(coding.palette.size(), entry + 1));
    coding.palette[entry] = {shown[0], shown[1], shown[2]};
    coding.pixels[index] = {entry};
  }
  return has_colours ? std::optional(coding) : std::nullopt;
}

Coding coding_of(const LabelMap& map) {
  if (std::optional<Coding> coding = palette_coding(map)) return std::move(*coding);
  const LabelValues values = map.values();
  Coding coding;
  if (!std::ranges::all_of(values, is_number_label)) {
    const bool has_alpha = std::ranges::count(values, kTransparentLabel) > 0;
    coding = {.colour_type = has_alpha ? PNG_COLOR_TYPE_RGBA : PNG_COLOR_TYPE_RGB, .pixel_bytes = has_alpha ? 4 : 3};
    std::ranges::transform(values, coding.pixels.begin(), rgba_of);
    return coding;
  }
  if (needs_two_bytes(values)) coding = {.bits = 16, .pixel_bytes = 2};
  for (size_t index = 0; index < coding.pixels.size(); ++index) {
    const size_t value = index < values.size() ? values[index] : index;
    coding.pixels[index] = {static_cast<uint8_t>(value >> (coding.bits - 8)), static_cast<uint8_t>(value)};
  }
  return coding;
}

class PngMaskWriter final : public MaskWriter {
 public:
  PngMaskWriter(File to, const LabelMap& labels) : file_(std::move(to)), coding_(coding_of(labels)) {}
  PngMaskWriter(const PngMaskWriter&) = delete;
  PngMaskWriter& operator=(const PngMaskWriter&) = delete;
  ~PngMaskWriter() override { png_destroy_write_struct(&png_, &info_); }

  void write_header(int64_t width, int64_t height) {
    png_ = png_create_write_struct(
        PNG_LIBPNG_VER_STRING, nullptr,
        [](png_structp, png_const_charp message) { fail(ErrorCode::kInternal, "cannot write a PNG: {}", message); },
        [](png_structp, png_const_charp) {});
    info_ = png_create_info_struct(png_);
    if (info_ == nullptr) throw std::bad_alloc();
    const auto append = [](png_structp png, png_bytep bytes, size_t count) {
      static_cast<File*>(png_get_io_ptr(png))->write(std::as_bytes(std::span(bytes, count)));
    };
    png_set_write_fn(png_, &file_, append, [](png_structp) {});
    png_set_IHDR(png_, info_, width, height, coding_.bits, coding_.colour_type, PNG_INTERLACE_NONE,
                 PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
    if (!coding_.palette.empty()) {
      png_set_PLTE(png_, info_, coding_.palette.data(), static_cast<int>(coding_.palette.size()));
    }
    png_set_filter(png_, PNG_FILTER_TYPE_BASE, PNG_FILTER_UP);  // A mask's rows are mostly alike.
    png_write_info(png_, info_);
    row_.resize(width * coding_.pixel_bytes);
  }

  void write(std::span<const float> classes) override {
    uint8_t* to = row_.data();
    for (const float index : classes) {
      to = std::copy_n(coding_.pixels[static_cast<size_t>(index)].begin(), coding_.pixel_bytes, to);
    }
    png_write_row(png_, row_.data());
  }

  void finish() override { png_write_end(png_, nullptr); }

 private:
  File file_;
  const Coding coding_;
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  std::vector<uint8_t> row_;
};

}  // namespace

std::unique_ptr<MaskWriter> make_png_mask_writer(File to, int64_t width, int64_t height, const LabelMap& labels) {
  auto writer = std::make_unique<PngMaskWriter>(std::move(to), labels);
  writer->write_header(width, height);
  return writer;
}

int64_t png_mask_writer_bytes(int64_t width) {
  constexpr int64_t kDeflateBytes = 320 << 10;
  constexpr int64_t kRows = 4;
  return kDeflateBytes + kRows * width * int64_t{sizeof(Pixel)};
}

}  // namespace traind
