#include <png.h>

#include <algorithm>
#include <bit>
#include <new>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "engine/data/image.h"

namespace traind {
namespace {

class Png final : public Image {
 public:
  Png(File file, Use use) : file_(std::move(file)), size_(file_.size()), gives_labels_(use == Use::kLabels) {}
  ~Png() override { png_destroy_read_struct(&png_, &info_, nullptr); }

  void read_header() {
    png_ = png_create_read_struct(
        PNG_LIBPNG_VER_STRING, nullptr,
        [](png_structp, png_const_charp message) {
          fail(ErrorCode::kDataLoss, "it is a damaged PNG image ({})", message);
        },
        [](png_structp, png_const_charp) {});
    info_ = png_create_info_struct(png_);
    if (info_ == nullptr) throw std::bad_alloc();
    png_set_read_fn(png_, this, [](png_structp png, png_bytep into, size_t count) {
      static_cast<Png*>(png_get_io_ptr(png))->read({into, count});
    });
    // Text and colour profiles are of no use here, and may be compressed from any size.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT, reinterpret_cast<png_const_bytep>("eXIf"), 1);
    png_read_info(png_, info_);

    const int colour = png_get_color_type(png_, info_);
    const bool has_alpha =
        (colour & PNG_COLOR_MASK_ALPHA) != 0 || (!gives_labels_ && png_get_valid(png_, info_, PNG_INFO_tRNS) != 0);
    header_ = {.width = png_get_image_width(png_, info_),
               .height = png_get_image_height(png_, info_),
               .channels = (colour & PNG_COLOR_MASK_COLOR) != 0 && !gives_indices() ? 3 : 1,
               .alpha = has_alpha ? Alpha::kStraight : Alpha::kNone,
               .bits = std::max<int>(png_get_bit_depth(png_, info_), 8),
               .is_bilevel = colour == PNG_COLOR_TYPE_GRAY && png_get_bit_depth(png_, info_) == 1,
               .orientation = orientation()};
    if (interlaced()) header_.buffer_bytes = row_bytes() * header_.height;
  }

  std::vector<uint32_t> palette() const override {
    png_colorp entries = nullptr;
    int count = 0;
    if (has_palette()) png_get_PLTE(png_, info_, &entries, &count);
    std::vector<uint32_t> colours(count);
    std::ranges::transform(std::span(entries, count), colours.begin(),
                           [](png_color entry) { return entry.red << 16 | entry.green << 8 | entry.blue; });
    return colours;
  }

  void start(const Window& window) override {
    window_ = window;
    if (!gives_labels_) {
      png_set_expand(png_);
    } else if (gives_indices()) {
      png_set_packing(png_);
    } else if (png_get_bit_depth(png_, info_) < 8) {
      png_set_expand_gray_1_2_4_to_8(png_);
    }
    if constexpr (std::endian::native == std::endian::little) png_set_swap(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    if (png_get_channels(png_, info_) != header_.bands()) {
      fail(ErrorCode::kDataLoss, "it is a damaged PNG image (its transparency does not fit its colours)");
    }
    pixels_.resize(interlaced() ? header_.buffer_bytes : row_bytes());
    // The last pass completes the rows as they are asked for.
    for (int pass = 1; pass < passes; ++pass) {
      for (int64_t y = 0; y < header_.height; ++y) read_row(y);
    }
    while (next_ < window.top) next_row();
  }

  const uint8_t* next_row() override { return read_row(next_++) + window_.left * header_.pixel_bytes(); }

  void finish() override {
    while (next_ < header_.height) next_row();
  }

 private:
  bool has_palette() const { return png_get_color_type(png_, info_) == PNG_COLOR_TYPE_PALETTE; }
  bool gives_indices() const { return gives_labels_ && has_palette(); }
  bool interlaced() const { return png_get_interlace_type(png_, info_) != PNG_INTERLACE_NONE; }
  int64_t row_bytes() const { return header_.width * header_.pixel_bytes(); }

  uint8_t* read_row(int64_t y) {
    uint8_t* row = pixels_.data() + (interlaced() ? y * row_bytes() : 0);
    png_read_row(png_, row, nullptr);
    return row;
  }

  void read(std::span<uint8_t> into) {
    if (std::ssize(into) > size_ - offset_) fail_truncated();
    file_.read_at(offset_, std::as_writable_bytes(into));
    offset_ += std::ssize(into);
    if (png_get_io_state(png_) == (PNG_IO_READING | PNG_IO_CHUNK_HDR)) check_chunk_header(into);
  }

  // libpng allocates and clears all that an EXIF chunk claims, before it reads any.
  static void check_chunk_header(std::span<const uint8_t> header) {
    constexpr uint32_t kMostExifBytes = 1 << 20;
    const uint32_t bytes = png_get_uint_32(header.data());
    if (bytes > kMostExifBytes && std::ranges::equal(header.subspan(4), std::string_view("eXIf"))) {
      fail(ErrorCode::kDataLoss, "it is a damaged PNG image (its EXIF data claims {} bytes)", bytes);
    }
  }

  int orientation() const {
    png_uint_32 size = 0;
    png_bytep data = nullptr;
    if (png_get_eXIf_1(png_, info_, &size, &data) == 0) return 1;
    return exif_orientation({data, size});
  }

  File file_;
  int64_t size_;
  bool gives_labels_;
  int64_t offset_ = 0;
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  Window window_;
  std::vector<uint8_t> pixels_;
  int64_t next_ = 0;
};

}  // namespace

std::unique_ptr<Image> open_png(File file, Image::Use use) {
  auto image = std::make_unique<Png>(std::move(file), use);
  image->read_header();
  return image;
}

}  // namespace traind
