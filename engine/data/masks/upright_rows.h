#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/file.h"
#include "engine/data/image.h"

namespace traind {

// An image's rows as a viewer shows them, once its EXIF orientation is applied, in the decoder's own samples.
class UprightRows {
 public:
  // Reads only the header. Refuses an image that has more than its colours and alpha.
  UprightRows(const File& file, Image::Use use);

  const Image::Header& header() const { return header_; }
  const std::vector<uint32_t>& palette() const { return palette_; }
  int64_t width() const { return is_transposed() ? header_.height : header_.width; }
  int64_t height() const { return is_transposed() ? header_.width : header_.height; }

  // Says that the rows will be read several times. A small image is then kept, and a large one is decoded each time.
  void expect_passes();
  // Valid until the next call. The first row follows the last.
  const uint8_t* next();
  // The most that it holds.
  int64_t bytes() const;

  // One sample of a row, which are counted over all bands.
  double sample(const uint8_t* row, int64_t index) const;

 private:
  bool is_transposed() const { return header_.orientation >= 5; }
  int64_t row_bytes() const { return header_.width * header_.pixel_bytes(); }
  const uint8_t* decode_row();

  File file_;
  const Image::Use use_;
  // Null between two passes.
  std::unique_ptr<Image> image_;
  const Image::Header header_;
  const std::vector<uint32_t> palette_;
  bool is_held_;
  // All rows as they are stored, if it is held.
  std::vector<uint8_t> stored_;
  std::vector<uint8_t> upright_;
  int64_t decoded_ = 0;
  int64_t given_ = 0;
};

}  // namespace traind
