#include <webp/decode.h>
#include <webp/demux.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "engine/data/whole_image.h"

namespace traind {
namespace {

constexpr int64_t kRiffHeaderBytes = 12;
constexpr int64_t kMostExifBytes = 1 << 16;
// Enough for the chunks of a still image, with room for unknown ones.
constexpr int kChunksRead = 32;
constexpr int64_t kHuffmanTableBytes = 2 << 20;

[[noreturn]] void fail_damaged() { fail(ErrorCode::kDataLoss, "it is a damaged WebP image"); }

class Webp final : public WholeImage {
 public:
  explicit Webp(File file) : file_(std::move(file)), size_(file_.size()) {
    if (chunk_at(0).bytes + 8 > size_) fail_truncated();
    const std::vector<uint8_t> start = read(0, std::min<int64_t>(size_, 64));
    WebPBitstreamFeatures features{};
    if (WebPGetFeatures(start.data(), start.size(), &features) != VP8_STATUS_OK) fail_damaged();
    animated_ = features.has_animation != 0;
    header_ = {.width = features.width,
               .height = features.height,
               .channels = 3,
               .alpha = animated_ || features.has_alpha != 0 ? Alpha::kStraight : Alpha::kNone};

    // libwebp's own parser would need the whole file, and a scan should not read that.
    bool lossless = animated_;
    int64_t offset = kRiffHeaderBytes;
    for (int count = 0; count < kChunksRead && offset + 8 <= size_; ++count) {
      const Chunk chunk = chunk_at(offset);
      lossless |= chunk.is("VP8L") || chunk.is("ALPH");
      if (chunk.is("EXIF") && offset + 8 + chunk.bytes <= size_) {
        header_.orientation = exif_orientation(read(offset + 8, std::min(chunk.bytes, kMostExifBytes)));
      }
      offset += 8 + chunk.bytes + chunk.bytes % 2;
    }
    // The result, or an animation's two canvases; lossless coding's pixels; a plane of alpha.
    const int64_t per_pixel =
        (animated_ ? 8 : header_.bands()) + (lossless ? 4 : 0) + (features.has_alpha != 0 ? 1 : 0);
    header_.buffer_bytes = size_ + per_pixel * header_.width * header_.height + (lossless ? kHuffmanTableBytes : 0);
  }

 private:
  struct Chunk {
    std::array<char, 4> tag;
    int64_t bytes;

    bool is(std::string_view name) const { return std::string_view(tag.data(), tag.size()) == name; }
  };

  std::vector<uint8_t> read(int64_t offset, int64_t count) const {
    std::vector<uint8_t> bytes(count);
    file_.read_at(offset, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  }

  Chunk chunk_at(int64_t offset) const {
    const std::vector<uint8_t> bytes = read(offset, 8);
    Chunk chunk{.bytes = int64_t{bytes[7]} << 24 | bytes[6] << 16 | bytes[5] << 8 | bytes[4]};
    std::copy_n(bytes.begin(), chunk.tag.size(), chunk.tag.begin());
    return chunk;
  }

  const uint8_t* decode(const Window& /*window*/) override {
    const std::vector<uint8_t> bytes = read(0, size_);
    if (animated_) return decode_first_frame({bytes.data(), bytes.size()});
    const int64_t row_bytes = header_.width * header_.bands();
    still_.resize(row_bytes * header_.height);
    const auto decode_into = header_.alpha == Alpha::kNone ? WebPDecodeRGBInto : WebPDecodeRGBAInto;
    if (decode_into(bytes.data(), bytes.size(), still_.data(), still_.size(), row_bytes) == nullptr) fail_damaged();
    return still_.data();
  }

  const uint8_t* decode_first_frame(const WebPData& data) {
    animation_.reset(WebPAnimDecoderNew(&data, nullptr));
    uint8_t* canvas = nullptr;
    int milliseconds = 0;
    if (!animation_ || WebPAnimDecoderGetNext(animation_.get(), &canvas, &milliseconds) == 0) fail_damaged();
    return canvas;
  }

  File file_;
  int64_t size_;
  bool animated_ = false;
  std::vector<uint8_t> still_;
  std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> animation_{nullptr, WebPAnimDecoderDelete};
};

}  // namespace

std::unique_ptr<Image> open_webp(File file) { return std::make_unique<Webp>(std::move(file)); }

}  // namespace traind
