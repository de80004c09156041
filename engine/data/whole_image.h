#pragma once

#include <cstdint>

#include "engine/data/image.h"

namespace traind {

// An image whose library decodes all of it at once.
class WholeImage : public Image {
 public:
  void start(const Window& window) final {
    pixels_ = decode(window);
    next_ = window.top * header_.width + window.left;
  }

  const uint8_t* next_row() final {
    const uint8_t* row = pixels_ + next_ * header_.pixel_bytes();
    next_ += header_.width;
    return row;
  }

  void finish() final {}

 protected:
  // Gives all the rows, whatever the window is. The subclass owns them.
  virtual const uint8_t* decode(const Window& window) = 0;

 private:
  const uint8_t* pixels_ = nullptr;
  int64_t next_ = 0;
};

}  // namespace traind
