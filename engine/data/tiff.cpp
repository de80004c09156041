#include <tiffio.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <new>
#include <vector>

#include "base/error.h"
#include "engine/data/picture.h"

namespace traind {
namespace {

constexpr int64_t kCodecBytes = 1 << 20;
constexpr uint64_t kMostBlockBytes = uint64_t{2} << 30;

// The first page, read a band at a time: a strip, or a row of tiles.
class Tiff final : public Picture {
 public:
  explicit Tiff(File file) : file_(std::move(file)) {}
  ~Tiff() override {
    TIFFRGBAImageEnd(&image_);
    if (tiff_ != nullptr) TIFFCleanup(tiff_);
  }

  void read_header() {
    open();
    drop_alpha();
    if (TIFFRGBAImageOK(tiff_, message_.data()) == 0 || TIFFRGBAImageBegin(&image_, tiff_, 1, message_.data()) == 0) {
      fail(ErrorCode::kDataLoss, "its kind of TIFF is not supported ({}); convert it to PNG", message_.data());
    }
    image_.req_orientation = image_.orientation;  // Leaves the rows as they are stored.
    header_ = {.width = image_.width,
               .height = image_.height,
               .channels = 3,
               .orientation = std::clamp<int>(image_.orientation, 1, 8)};
    check_extents(header_);

    const bool tiled = TIFFIsTiled(tiff_) != 0;
    uint32_t rows = 0;
    TIFFGetFieldDefaulted(tiff_, tiled ? TIFFTAG_TILELENGTH : TIFFTAG_ROWSPERSTRIP, &rows);
    band_rows_ = std::clamp<int64_t>(rows, 1, header_.height);
    const uint64_t block = tiled ? TIFFTileSize64(tiff_) : TIFFStripSize64(tiff_);
    if (block > kMostBlockBytes) fail(ErrorCode::kDataLoss, "its TIFF strips or tiles are over 2 GiB each");
    const uint32_t blocks = tiled ? TIFFNumberOfTiles(tiff_) : TIFFNumberOfStrips(tiff_);
    const int64_t planes = image_.isContig != 0 ? 1 : 4;
    header_.buffer_bytes = kCodecBytes + blocks * int64_t{2 * sizeof(uint64_t)} + largest_stored_block(blocks) +
                           planes * block + band_rows_ * header_.width * sizeof(uint32_t);
  }

  void start(const Window& window) override {
    left_ = window.left;
    next_ = window.top;
    band_.resize(band_rows_ * header_.width);
    row_.resize(window.width * 3);
  }

  const uint8_t* next_row() override {
    if (const int64_t top = next_ - next_ % band_rows_; top != band_top_) read_band(top);
    const uint32_t* pixel = &band_[(next_++ - band_top_) * header_.width + left_];
    for (size_t i = 0; i < row_.size(); i += 3, ++pixel) {
      row_[i] = TIFFGetR(*pixel);
      row_[i + 1] = TIFFGetG(*pixel);
      row_[i + 2] = TIFFGetB(*pixel);
    }
    return row_.data();
  }

  void finish() override {}

 private:
  [[noreturn]] void fail_damaged() const {
    fail(ErrorCode::kDataLoss, "it is a truncated or damaged TIFF image ({})", message_.data());
  }

  void open() {
    const std::unique_ptr<TIFFOpenOptions, void (*)(TIFFOpenOptions*)> options(TIFFOpenOptionsAlloc(),
                                                                               TIFFOpenOptionsFree);
    if (!options) throw std::bad_alloc();
    const auto keep = [](TIFF*, void* self, const char*, const char* format, va_list arguments) {
      auto& message = static_cast<Tiff*>(self)->message_;
      std::vsnprintf(message.data(), message.size(), format, arguments);
      return 1;
    };
    TIFFOpenOptionsSetErrorHandlerExtR(options.get(), keep, this);
    TIFFOpenOptionsSetWarningHandlerExtR(options.get(), keep, this);
    // "m" keeps the file from being mapped, which would count as resident memory.
    tiff_ = TIFFFdOpenExt(file_.descriptor(), "TIFF", "rm", options.get());
    if (tiff_ == nullptr) fail_damaged();
  }

  // libtiff multiplies colours by their alpha, unless it believes that the file has done so.
  void drop_alpha() {
    uint16_t count = 0;
    const uint16_t* kinds = nullptr;
    if (TIFFGetField(tiff_, TIFFTAG_EXTRASAMPLES, &count, &kinds) == 0 || count == 0) return;
    const std::vector<uint16_t> associated(count, EXTRASAMPLE_ASSOCALPHA);
    TIFFSetField(tiff_, TIFFTAG_EXTRASAMPLES, count, associated.data());
  }

  // Also finds truncation, whichever rows are read later.
  int64_t largest_stored_block(uint32_t blocks) const {
    const uint64_t size = file_.size();
    uint64_t largest = 0;
    for (uint32_t block = 0; block < blocks; ++block) {
      const uint64_t bytes = TIFFGetStrileByteCount(tiff_, block);
      if (bytes > size || TIFFGetStrileOffset(tiff_, block) > size - bytes) fail_truncated();
      largest = std::max(largest, bytes);
    }
    return largest;
  }

  void read_band(int64_t top) {
    image_.row_offset = top;
    if (TIFFRGBAImageGet(&image_, band_.data(), header_.width, std::min(band_rows_, header_.height - top)) == 0) {
      fail_damaged();
    }
    band_top_ = top;
  }

  File file_;
  TIFF* tiff_ = nullptr;
  TIFFRGBAImage image_{};
  // libtiff's last message, in the size that its interface demands.
  std::array<char, 1024> message_{};
  int64_t band_rows_ = 0;
  int64_t band_top_ = -1;
  std::vector<uint32_t> band_;
  int64_t left_ = 0;
  int64_t next_ = 0;
  std::vector<uint8_t> row_;
};

}  // namespace

std::unique_ptr<Picture> open_tiff(File file) {
  auto picture = std::make_unique<Tiff>(std::move(file));
  picture->read_header();
  return picture;
}

}  // namespace traind
