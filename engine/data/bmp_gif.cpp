#include <stb/stb_image.h>

#include <algorithm>
#include <array>
#include <exception>
#include <vector>

#include "base/error.h"
#include "engine/data/whole_image.h"

namespace traind {
namespace {

// Feeds stb_image, which would read zeros past the end of a file and cannot be unwound by an exception.
class ByteStream {
 public:
  explicit ByteStream(File file) : file_(std::move(file)), size_(file_.size()) {}

  uint8_t byte_at(int64_t offset) const { return number_at(offset, 1); }

  // A little-endian number.
  uint32_t number_at(int64_t offset, int bytes) const {
    if (offset + bytes > size_) fail_truncated();
    std::array<uint8_t, 4> digits{};
    file_.read_at(offset, std::as_writable_bytes(std::span(digits).first(bytes)));
    return digits[0] | digits[1] << 8 | digits[2] << 16 | uint32_t{digits[3]} << 24;
  }

  // The library will see the byte at `offset` without its lowest bit.
  void hide_lowest_bit(int64_t offset) { hidden_ = offset; }

  // Calls an stb function from the start of the file.
  template <typename Function, typename... Args>
  auto run(Function function, Args... args) {
    static constexpr stbi_io_callbacks kCallbacks{
        .read = [](void* self, char* into, int count) { return static_cast<ByteStream*>(self)->read(into, count); },
        .skip = [](void* self, int count) { static_cast<ByteStream*>(self)->offset_ += count; },
        .eof = [](void* self) -> int { return static_cast<ByteStream*>(self)->left() <= 0; }};
    offset_ = 0;
    error_ = nullptr;
    return function(&kCallbacks, this, args...);
  }

  // Throws what went wrong with reading in the last run.
  void check() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  int64_t left() const { return size_ - offset_; }

  int read(char* into, int wanted) {
    try {
      if (left() <= 0) fail_truncated();
      const int count = std::min<int64_t>(wanted, left());
      // The library asks for 128 bytes at a time.
      if (offset_ < block_start_ || offset_ + count > block_start_ + std::ssize(block_)) {
        block_start_ = offset_;
        block_.resize(std::min<int64_t>(std::max(count, offset_ == 0 ? 2 << 10 : 64 << 10), left()));
        file_.read_at(offset_, std::as_writable_bytes(std::span(block_)));
      }
      std::copy_n(&block_[offset_ - block_start_], count, into);
      if (hidden_ >= offset_ && hidden_ < offset_ + count) into[hidden_ - offset_] &= ~1;
      offset_ += count;
      return count;
    } catch (...) {
      error_ = std::current_exception();
      return 0;
    }
  }

  File file_;
  int64_t size_;
  int64_t offset_ = 0;
  int64_t hidden_ = -1;
  std::vector<char> block_;
  int64_t block_start_ = 0;
  std::exception_ptr error_;
};

// stb_image leaves a transparent pixel black, unless it does not see that there are any.
void hide_transparency(ByteStream& gif) {
  constexpr uint8_t kExtension = 0x21;
  constexpr uint8_t kGraphicControl = 0xf9;
  const uint8_t flags = gif.byte_at(10);
  int64_t offset = 13 + ((flags & 0x80) != 0 ? 6 << (flags & 7) : 0);
  while (gif.byte_at(offset) == kExtension) {
    if (gif.byte_at(offset + 1) == kGraphicControl) gif.hide_lowest_bit(offset + 3);
    offset += 2;
    while (const uint8_t length = gif.byte_at(offset++)) offset += length;
  }
}

class StbImage final : public WholeImage {
 public:
  enum class Format { kBmp, kGif };

  StbImage(ByteStream source, Format format) : source_(std::move(source)), format_(format) {
    constexpr int kGifBytesPerPixel = 9;
    int width = 0;
    int height = 0;
    int bands = 0;
    if (source_.run(stbi_info_from_callbacks, &width, &height, &bands) == 0 || width == 0 || height == 0)
      fail_damaged();
    header_ = {.width = width,
               .height = std::abs(int64_t{height}),  // A top-down BMP's is negative.
               .channels = 3,
               .alpha = bands == 4 ? Alpha::kStraight : Alpha::kNone};
    check_extents(header_);
    header_.buffer_bytes = (format == Format::kGif ? kGifBytesPerPixel : bands) * header_.width * header_.height;
  }

  // A BMP's lies between its header and its pixels.
  std::vector<uint32_t> palette() const override {
    constexpr int64_t kFileHeaderBytes = 14;
    constexpr int64_t kCoreHeaderBytes = 12;
    if (format_ != Format::kBmp) return {};
    const int64_t header_bytes = source_.number_at(kFileHeaderBytes, 4);
    const bool is_core = header_bytes == kCoreHeaderBytes;
    const uint32_t bits = source_.number_at(is_core ? 24 : 28, 2);
    if (bits > 8) return {};
    const int64_t start = kFileHeaderBytes + header_bytes;
    const int64_t step = is_core ? 3 : 4;
    std::vector<uint32_t> colours(std::clamp<int64_t>((source_.number_at(10, 4) - start) / step, 0, 1 << bits));
    for (int64_t index = 0; index < std::ssize(colours); ++index) {
      colours[index] = source_.number_at(start + index * step, 3);
    }
    return colours;
  }

 private:
  [[noreturn]] void fail_damaged() const {
    source_.check();
    fail(ErrorCode::kDataLoss, "it is a damaged {} image", format_ == Format::kGif ? "GIF" : "BMP");
  }

  const uint8_t* decode(const Window& window) override {
    if (format_ == Format::kGif && window.drops_alpha) hide_transparency(source_);
    int width = 0;
    int height = 0;
    int stored_bands = 0;
    pixels_.reset(source_.run(stbi_load_from_callbacks, &width, &height, &stored_bands, header_.bands()));
    source_.check();
    if (!pixels_ || width != header_.width || height != header_.height) fail_damaged();
    return pixels_.get();
  }

  ByteStream source_;
  Format format_;
  std::unique_ptr<uint8_t, void (*)(void*)> pixels_{nullptr, stbi_image_free};
};

}  // namespace

std::unique_ptr<Image> open_bmp(File file) {
  ByteStream source(std::move(file));
  const bool names_compression = source.byte_at(14) > 12;
  if (names_compression && (source.byte_at(30) == 1 || source.byte_at(30) == 2)) {
    fail(ErrorCode::kDataLoss, "run-length coded BMP images are not supported; convert it to PNG");
  }
  return std::make_unique<StbImage>(std::move(source), StbImage::Format::kBmp);
}

std::unique_ptr<Image> open_gif(File file) {
  return std::make_unique<StbImage>(ByteStream(std::move(file)), StbImage::Format::kGif);
}

}  // namespace traind
