#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/file.h"

namespace traind {

class BandReader;

// An image that is read once, a row at a time, so that a large one need not be held whole.
// Damage throws kDataLoss with a message that goes after the file's name; the image is then of no further use.
class Image {
 public:
  enum class Alpha { kNone, kStraight, kPremultiplied };
  // kSamples also reads samples of 32 and 64 bits. So does kLabels, which where it can gives a palette's indices as one
  // channel, and takes no colour for transparent.
  enum class Use { kPhoto, kSamples, kLabels };
  // Planes of Y, Cb and Cr, by their chroma subsampling.
  enum class Planes : uint8_t { kNone, k444, k422, k420 };

  struct Header {
    // As stored, before the orientation is applied.
    int64_t width = 0;
    int64_t height = 0;
    // Grey (1) or RGB (3). Any alpha follows them in each pixel.
    int channels = 0;
    Alpha alpha = Alpha::kNone;
    // Of each sample, in this machine's byte order. A photo's have 8 or 16.
    int bits = 8;
    bool is_signed = false;
    bool is_float = false;
    // Whether the file has one bit a pixel, for black and white.
    bool is_bilevel = false;
    bool is_lossy = false;
    // What the file holds beside the rows that are read.
    int other_bands = 0;
    bool has_other_pages = false;
    // EXIF's, from 1 to 8.
    int orientation = 1;
    // The most that the decoder can shrink the image for less than the price of decoding it: a power of two.
    int most_shrink = 1;
    // What the decoder holds beyond a few rows: many formats cannot be streamed.
    int64_t buffer_bytes = 0;
    // What read_planes gives.
    Planes planes = Planes::kNone;

    int bands() const { return channels + (alpha == Alpha::kNone ? 0 : 1); }
    int pixel_bytes() const { return bands() * bits / 8; }
  };

  // The part to read, in pixels of the image after shrinking, which rounds its sides up.
  struct Window {
    int shrink = 1;
    int64_t left = 0;
    int64_t width = 0;
    int64_t top = 0;
    // Only a hint of how many rows will be read.
    int64_t height = 0;
    // If so, transparent pixels must keep their colours, and their alpha does not matter.
    bool drops_alpha = false;
  };

  Image() = default;
  Image(const Image&) = delete;
  Image& operator=(const Image&) = delete;
  virtual ~Image() = default;

  const Header& header() const { return header_; }
  // As 0xrrggbb. Empty if the file has none, and for a GIF.
  virtual std::vector<uint32_t> palette() const { return {}; }

  virtual void start(const Window& window) = 0;
  // The window's part of its next row, valid until the next call.
  virtual const uint8_t* next_row() = 0;
  // Throws if the file is truncated, whichever rows were read.
  virtual void finish() = 0;

  // Takes the place of `start` and `next_row`, for the whole image at full size. Null if the header has no planes. The
  // reader may also throw kDataLoss for damage that `next_row` would get over.
  virtual BandReader* read_planes() { return nullptr; }

 protected:
  Header header_;
};

// Whether the file starts as a format that open_image reads.
bool is_image(const File& file);

// Chooses the decoder by the file's content and reads the header. Throws kDataLoss for what it cannot read.
std::unique_ptr<Image> open_image(File file, Image::Use use = Image::Use::kPhoto);

// The decoders, and what they share.
std::unique_ptr<Image> open_jpeg(File file);
std::unique_ptr<Image> open_png(File file, Image::Use use);
std::unique_ptr<Image> open_webp(File file);
std::unique_ptr<Image> open_tiff(File file, Image::Use use);
std::unique_ptr<Image> open_bmp(File file);
std::unique_ptr<Image> open_gif(File file);
// Throws for an image without pixels, or with too many.
void check_extents(const Image::Header& header);
// `exif` may start with "Exif\0\0". Gives 1, upright, if it says nothing usable.
int exif_orientation(std::span<const uint8_t> exif);
[[noreturn]] void fail_truncated();

}  // namespace traind
