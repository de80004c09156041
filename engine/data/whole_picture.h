#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "engine/data/picture.h"

namespace traind {

// A picture whose library decodes all of it at once.
class WholePicture : public Picture {
 public:
  void start(const Window& window) final {
    pixels_ = decode();
    next_ = window.top * header_.width + window.left;
    row_.resize(window.width * 3);
  }

  const uint8_t* next_row() final {
    const uint8_t* row = pixels_.data + next_ * pixels_.channels;
    next_ += header_.width;
    if (pixels_.channels == 3) return row;
    for (size_t i = 0; i < row_.size(); i += 3, row += 4) std::copy_n(row, 3, &row_[i]);
    return row_.data();
  }

  void finish() final {}

 protected:
  // RGB or RGBA, which the subclass owns.
  struct Pixels {
    const uint8_t* data = nullptr;
    int channels = 0;
  };
  virtual Pixels decode() = 0;

 private:
  Pixels pixels_;
  int64_t next_ = 0;
  std::vector<uint8_t> row_;
};

}  // namespace traind
