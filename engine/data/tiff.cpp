#include <tiffio.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <exception>
#include <new>
#include <vector>

#include "base/error.h"
#include "engine/data/image.h"

namespace traind {
namespace {

constexpr int64_t kCodecBytes = 1 << 20;
constexpr uint64_t kMostBlockBytes = uint64_t{2} << 30;

// An open TIFF file, at its first page. That is stored in blocks: strips, or tiles.
class TiffFile {
 public:
  explicit TiffFile(File file) : file_(std::move(file)), size_(file_.size()) {
    const std::unique_ptr<TIFFOpenOptions, void (*)(TIFFOpenOptions*)> options(TIFFOpenOptionsAlloc(),
                                                                               TIFFOpenOptionsFree);
    if (!options) throw std::bad_alloc();
    const auto keep = [](TIFF*, void* self, const char*, const char* format, va_list arguments) {
      auto& message = static_cast<TiffFile*>(self)->message_;
      std::vsnprintf(message.data(), message.size(), format, arguments);
      return 1;
    };
    TIFFOpenOptionsSetErrorHandlerExtR(options.get(), keep, this);
    TIFFOpenOptionsSetWarningHandlerExtR(options.get(), keep, this);
    // "m" keeps the file from being mapped, which would count as resident memory.
    tiff_.reset(TIFFClientOpenExt(
        "TIFF", "rm", this,
        [](thandle_t self, void* into, tmsize_t count) { return static_cast<TiffFile*>(self)->read(into, count); },
        [](thandle_t, void*, tmsize_t) -> tmsize_t { return -1; },
        [](thandle_t self, toff_t offset, int whence) { return static_cast<TiffFile*>(self)->seek(offset, whence); },
        [](thandle_t) { return 0; }, [](thandle_t self) { return static_cast<TiffFile*>(self)->size_; }, nullptr,
        nullptr, options.get()));
    if (!tiff_ || read_error_) fail_damaged();
  }

  TIFF* get() const { return tiff_.get(); }
  char* message() { return message_.data(); }
  [[noreturn]] void fail_damaged() const {
    if (read_error_) std::rethrow_exception(read_error_);
    fail(ErrorCode::kDataLoss, "it is a truncated or damaged TIFF image ({})", message_.data());
  }

  // `T` must be the tag's own type.
  template <typename T>
  T field(uint32_t tag, T absent = 0) const {
    TIFFGetFieldDefaulted(get(), tag, &absent);
    return absent;
  }

  // The kinds of the bands that follow the colours.
  std::span<const uint16_t> extra_samples() const {
    uint16_t count = 0;
    const uint16_t* kinds = nullptr;
    TIFFGetField(get(), TIFFTAG_EXTRASAMPLES, &count, &kinds);
    return {kinds, count};
  }

  bool is_tiled() const { return TIFFIsTiled(get()) != 0; }

  int64_t block_bytes() const {
    const uint64_t bytes = is_tiled() ? TIFFTileSize64(get()) : TIFFStripSize64(get());
    if (bytes > kMostBlockBytes) fail(ErrorCode::kDataLoss, "its TIFF strips or tiles are over 2 GiB each");
    return bytes;
  }

  // What libtiff holds while it decodes. Also finds truncation, whichever rows are read later.
  int64_t decoder_bytes() const {
    const uint32_t blocks = is_tiled() ? TIFFNumberOfTiles(get()) : TIFFNumberOfStrips(get());
    uint64_t largest = 0;
    for (uint32_t block = 0; block < blocks; ++block) {
      const uint64_t bytes = TIFFGetStrileByteCount(get(), block);
      if (bytes > size_ || TIFFGetStrileOffset(get(), block) > size_ - bytes) fail_truncated();
      largest = std::max(largest, bytes);
    }
    return kCodecBytes + blocks * int64_t{2 * sizeof(uint64_t)} + largest;
  }

  // A thumbnail, a pyramid's next level or a mask is no such page.
  bool has_second_page_like_first() const {
    if (TIFFLastDirectory(get()) != 0) return false;
    const auto size = [&] {
      return std::pair(field<uint32_t>(TIFFTAG_IMAGEWIDTH), field<uint32_t>(TIFFTAG_IMAGELENGTH));
    };
    const auto first = size();
    const bool found = TIFFReadDirectory(get()) != 0 && size() == first &&
                       (field<uint32_t>(TIFFTAG_SUBFILETYPE) & (FILETYPE_REDUCEDIMAGE | FILETYPE_MASK)) == 0;
    if (TIFFSetDirectory(get(), 0) == 0 || read_error_) fail_damaged();
    return found;
  }

 private:
  tmsize_t read(void* into, tmsize_t wanted) {
    const uint64_t count = std::min<uint64_t>(wanted, size_ - std::min(position_, size_));
    try {
      file_.read_at(static_cast<int64_t>(position_), {static_cast<std::byte*>(into), count});
    } catch (...) {
      read_error_ = std::current_exception();
      return -1;
    }
    position_ += count;
    return static_cast<tmsize_t>(count);
  }

  toff_t seek(toff_t offset, int whence) {
    return position_ = offset + (whence == SEEK_CUR ? position_ : (whence == SEEK_END ? size_ : 0));
  }

  File file_;
  uint64_t size_;
  uint64_t position_ = 0;
  // libtiff would take it for damage, or go on without the tag that it was reading.
  std::exception_ptr read_error_;
  // libtiff's last message, in the size that its interface demands.
  std::array<char, 1024> message_{};
  std::unique_ptr<TIFF, void (*)(TIFF*)> tiff_{nullptr, TIFFCleanup};
};

// The first page, read a row of blocks at a time.
class Tiff : public Image {
 public:
  void start(const Window& window) final {
    left_ = window.left;
    next_ = window.top;
  }

  const uint8_t* next_row() final {
    if (const int64_t top = next_ - next_ % block_rows_; top != top_) {
      rows_ = read_rows(top, std::min(block_rows_, header_.height - top));
      top_ = top;
    }
    return rows_ + ((next_++ - top_) * header_.width + left_) * header_.pixel_bytes();
  }

  void finish() final {}

  std::vector<uint32_t> palette() const final {
    std::array<uint16_t*, 3> maps{};
    const auto bits = file_->field<uint16_t>(TIFFTAG_BITSPERSAMPLE);
    if (file_->field<uint16_t>(TIFFTAG_PHOTOMETRIC) != PHOTOMETRIC_PALETTE || bits > 8 ||
        TIFFGetField(file_->get(), TIFFTAG_COLORMAP, maps.data(), &maps[1], &maps[2]) == 0) {
      return {};
    }
    std::vector<uint32_t> colours(size_t{1} << bits);
    // Some programs write bytes where 16 bits belong.
    const auto is_wide = [&](uint16_t* map) { return std::ranges::max(std::span(map, colours.size())) > UINT8_MAX; };
    const int shift = std::ranges::any_of(maps, is_wide) ? 8 : 0;
    for (size_t index = 0; index < colours.size(); ++index) {
      for (const uint16_t* map : maps) colours[index] = colours[index] << 8 | map[index] >> shift;
    }
    return colours;
  }

 protected:
  explicit Tiff(std::unique_ptr<TiffFile> file) : file_(std::move(file)) {
    header_ = {.width = file_->field<uint32_t>(TIFFTAG_IMAGEWIDTH),
               .height = file_->field<uint32_t>(TIFFTAG_IMAGELENGTH),
               .has_other_pages = file_->has_second_page_like_first(),
               .orientation = std::clamp<int>(file_->field<uint16_t>(TIFFTAG_ORIENTATION), 1, 8)};
    check_extents(header_);
    header_.is_lossy = file_->field<uint16_t>(TIFFTAG_COMPRESSION) == COMPRESSION_JPEG;
    const auto rows = file_->field<uint32_t>(file_->is_tiled() ? TIFFTAG_TILELENGTH : TIFFTAG_ROWSPERSTRIP);
    block_rows_ = std::clamp<int64_t>(rows, 1, header_.height);
  }

  // Those of one row of blocks, in the header's layout. The subclass owns them.
  virtual const uint8_t* read_rows(int64_t top, int64_t count) = 0;

  TiffFile& file() const { return *file_; }
  int64_t pixels_at_once() const { return block_rows_ * header_.width; }

 private:
  std::unique_ptr<TiffFile> file_;
  int64_t block_rows_ = 0;
  const uint8_t* rows_ = nullptr;
  int64_t top_ = -1;
  int64_t left_ = 0;
  int64_t next_ = 0;
};

// Grey, RGB or a palette's indices, read as they are stored.
class PlainTiff final : public Tiff {
 public:
  static bool reads(const TiffFile& file, Use use) {
    const auto colours = file.field<uint16_t>(TIFFTAG_PHOTOMETRIC, UINT16_MAX);
    const auto bits = file.field<uint16_t>(TIFFTAG_BITSPERSAMPLE);
    const auto format = file.field<uint16_t>(TIFFTAG_SAMPLEFORMAT);
    const bool is_whole = format == SAMPLEFORMAT_UINT || format == SAMPLEFORMAT_INT;
    const bool is_narrow = is_whole && (bits == 8 || bits == 16);
    const bool is_wide = (is_whole || format == SAMPLEFORMAT_IEEEFP) && (bits == 32 || bits == 64);
    if (colours == PHOTOMETRIC_PALETTE) return use == Use::kLabels && bits == 8;
    if (colours == PHOTOMETRIC_MINISWHITE) return is_narrow;
    return (colours == PHOTOMETRIC_MINISBLACK ||
            (colours == PHOTOMETRIC_RGB && file.field<uint16_t>(TIFFTAG_SAMPLESPERPIXEL) >= 3)) &&
           (is_narrow || (is_wide && use != Use::kPhoto));
  }

  explicit PlainTiff(std::unique_ptr<TiffFile> opened)
      : Tiff(std::move(opened)),
        stored_bands_(file().field<uint16_t>(TIFFTAG_SAMPLESPERPIXEL)),
        has_planes_(file().field<uint16_t>(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE),
        block_width_(file().is_tiled() ? file().field<uint32_t>(TIFFTAG_TILEWIDTH) : header_.width) {
    const auto colours = file().field<uint16_t>(TIFFTAG_PHOTOMETRIC);
    header_.channels = colours == PHOTOMETRIC_RGB ? 3 : 1;
    header_.bits = file().field<uint16_t>(TIFFTAG_BITSPERSAMPLE);
    header_.is_signed = file().field<uint16_t>(TIFFTAG_SAMPLEFORMAT) == SAMPLEFORMAT_INT;
    header_.is_float = file().field<uint16_t>(TIFFTAG_SAMPLEFORMAT) == SAMPLEFORMAT_IEEEFP && header_.bits >= 32;
    if (const auto extras = file().extra_samples(); !extras.empty() && stored_bands_ > header_.channels) {
      if (extras[0] == EXTRASAMPLE_UNASSALPHA) header_.alpha = Alpha::kStraight;
      if (extras[0] == EXTRASAMPLE_ASSOCALPHA) header_.alpha = Alpha::kPremultiplied;
    }
    header_.other_bands = stored_bands_ - header_.bands();
    header_.buffer_bytes = file().decoder_bytes() + file().block_bytes() + pixels_at_once() * header_.pixel_bytes();
    flipped_bits_ = colours == PHOTOMETRIC_MINISWHITE ? 0xff : 0;
  }

 private:
  const uint8_t* read_rows(int64_t top, int64_t count) override {
    rows_.resize(pixels_at_once() * header_.pixel_bytes());
    block_.resize(file().block_bytes());
    for (int64_t left = 0; left < header_.width; left += block_width_) {
      for (int band = 0; band < header_.bands(); ++band) {
        if (band == 0 || has_planes_) read_block(left, top, count, band);
        copy_band(left, count, band);
      }
    }
    return rows_.data();
  }

  int64_t stored_pixel_bytes() const { return (has_planes_ ? 1 : stored_bands_) * header_.bits / 8; }

  void read_block(int64_t left, int64_t top, int64_t count, int plane) {
    TIFF* tiff = file().get();
    const int64_t size = std::ssize(block_);
    const int64_t bytes =
        file().is_tiled() ? TIFFReadEncodedTile(tiff, TIFFComputeTile(tiff, left, top, 0, plane), block_.data(), size)
                          : TIFFReadEncodedStrip(tiff, TIFFComputeStrip(tiff, top, plane), block_.data(), size);
    if (bytes < count * block_width_ * stored_pixel_bytes()) file().fail_damaged();
  }

  void copy_band(int64_t left, int64_t count, int band) {
    const int64_t size = header_.bits / 8;
    const int64_t from_step = stored_pixel_bytes();
    const int64_t to_step = header_.pixel_bytes();
    const int64_t columns = std::min(block_width_, header_.width - left);
    const uint8_t flipped = band < header_.channels ? flipped_bits_ : 0;
    for (int64_t y = 0; y < count; ++y) {
      const uint8_t* from = &block_[y * block_width_ * from_step + (has_planes_ ? 0 : band * size)];
      uint8_t* to = &rows_[(y * header_.width + left) * to_step + band * size];
      for (int64_t byte = 0; byte < size; ++byte) {
        for (int64_t x = 0; x < columns; ++x) to[x * to_step + byte] = from[x * from_step + byte] ^ flipped;
      }
    }
  }

  int stored_bands_;
  bool has_planes_;
  int64_t block_width_;
  // In each byte of a colour, so that larger values are lighter.
  uint8_t flipped_bits_ = 0;
  std::vector<uint8_t> block_;
  std::vector<uint8_t> rows_;
};

// Any other kind that libtiff can turn into RGB: palette, CMYK, YCbCr, or fewer bits.
class ConvertedTiff final : public Tiff {
 public:
  explicit ConvertedTiff(std::unique_ptr<TiffFile> opened) : Tiff(std::move(opened)) {
    header_.channels = 3;
    header_.is_bilevel = file().field<uint16_t>(TIFFTAG_BITSPERSAMPLE) == 1 &&
                         file().field<uint16_t>(TIFFTAG_PHOTOMETRIC) <= PHOTOMETRIC_MINISBLACK;
    header_.other_bands = static_cast<int>(file().extra_samples().size());
    const int64_t planes = file().field<uint16_t>(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE ? 4 : 1;
    char* message = file().message();
    if (TIFFRGBAImageOK(file().get(), message) == 0 || TIFFRGBAImageBegin(&image_, file().get(), 1, message) == 0) {
      fail(ErrorCode::kDataLoss, "its kind of TIFF is not supported ({}); convert it to PNG, or the set to npy",
           message);
    }
    image_.req_orientation = image_.orientation;  // Leaves the rows as they are stored.
    header_.buffer_bytes = file().decoder_bytes() + planes * file().block_bytes() + pixels_at_once() * sizeof(uint32_t);
  }

 private:
  struct Rgba : TIFFRGBAImage {
    Rgba() : TIFFRGBAImage{} {}
    Rgba(const Rgba&) = delete;
    ~Rgba() { TIFFRGBAImageEnd(this); }
  };

  const uint8_t* read_rows(int64_t top, int64_t count) override {
    pixels_.resize(pixels_at_once());
    image_.row_offset = top;
    if (TIFFRGBAImageGet(&image_, pixels_.data(), header_.width, count) == 0) file().fail_damaged();
    auto* const rgb = reinterpret_cast<uint8_t*>(pixels_.data());
    for (uint8_t* next = rgb; const uint32_t pixel : pixels_) {
      *next++ = TIFFGetR(pixel);
      *next++ = TIFFGetG(pixel);
      *next++ = TIFFGetB(pixel);
    }
    return rgb;
  }

  Rgba image_;
  std::vector<uint32_t> pixels_;
};

}  // namespace

std::unique_ptr<Image> open_tiff(File file, Image::Use use) {
  auto opened = std::make_unique<TiffFile>(std::move(file));
  if (PlainTiff::reads(*opened, use)) return std::make_unique<PlainTiff>(std::move(opened));
  return std::make_unique<ConvertedTiff>(std::move(opened));
}

}  // namespace traind
