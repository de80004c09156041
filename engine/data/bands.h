#pragma once

// A decoded image in bands of a few rows each. Most JPEGs are decoded in this form, and the cache keeps it.

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "engine/data/image.h"

namespace traind {

// A band of packed pixels is its rows. Any other is its rows of Y, then those of Cb, then those of Cr.
struct BandLayout {
  // For an image that the decoder shrinks by this factor. Only one of full size has planes.
  static BandLayout of(const Image::Header& header, int shrink);

  bool is_packed() const { return planes == Image::Planes::kNone; }
  // The pixels along each axis that share one sample of Cb and one of Cr.
  int chroma_width() const { return planes == Image::Planes::k422 || planes == Image::Planes::k420 ? 2 : 1; }
  int chroma_height() const { return planes == Image::Planes::k420 ? 2 : 1; }

  // Of one band. The last band has the same size, though the image may end within it.
  int64_t rows() const { return kBlockSide * chroma_height(); }
  int64_t bytes() const { return is_packed() ? rows() * pitch() : plane_offset(3); }
  int64_t count() const { return (height + rows() - 1) / rows(); }

  // The bytes of a row. A plane's rows hold an even number of JPEG's minimum coded units.
  int64_t pitch(int plane = 0) const;
  // Where a plane starts in its band.
  int64_t plane_offset(int plane) const {
    return plane == 0 ? 0 : rows() * pitch() + (plane - 1) * kBlockSide * pitch(1);
  }

  static constexpr int64_t kBlockSide = 8;

  int64_t width = 0;
  int64_t height = 0;
  Image::Planes planes = Image::Planes::kNone;
  // Of a packed pixel.
  int pixel_bytes = 0;
};

class BandReader {
 public:
  virtual ~BandReader() = default;
  // Fills at least the pixels from `left` to `right` of a band. Each call is for a later band than the last.
  virtual void read(int64_t index, int64_t left, int64_t right, uint8_t* band) = 0;
};

// Gives a window's rows as Image::next_row does: packed pixels as they are, and planes as RGB.
class BandRows {
 public:
  // The reader must outlive this.
  BandRows(const BandLayout& layout, BandReader& reader, const Image::Window& window);

  // Throws what the reader throws.
  const uint8_t* next_row();

 private:
  // Reads on to this band. The band before it stays valid.
  const uint8_t* band(int64_t index);
  const uint8_t* convert(int64_t y);

  const BandLayout layout_;
  BandReader& reader_;
  const Image::Window window_;
  int64_t next_row_;
  int64_t next_band_;
  // Two, which take turns.
  std::vector<uint8_t> bands_;
  std::vector<int16_t> scratch_;
  std::vector<uint8_t> rgb_;
};

}  // namespace traind
