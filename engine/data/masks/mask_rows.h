#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/data/label_map.h"
#include "engine/data/masks/upright_rows.h"

namespace traind {

// The labels of a mask that is an image: a palette's indices, or else numbers for greys and colours for the rest.
class MaskRows {
 public:
  // The most that reading a mask holds beside its UprightRows, with its census or its classes.
  static int64_t bytes(int64_t width);

  explicit MaskRows(const File& file);

  int64_t height() const { return rows_.height(); }
  // A colour for each index. Empty unless the labels are indices.
  const std::vector<Label>& palette() const { return palette_; }
  // Then white is 255.
  bool is_bilevel() const { return is_bilevel_; }
  bool is_lossy() const { return rows_.header().is_lossy; }

  // Valid until the next call. Refuses a sample that is no whole number from 0 to kMaxLabelValue.
  std::span<const Label> next();

 private:
  Label label_at(const uint8_t* row, int64_t x);

  const std::string name_;
  UprightRows rows_;
  std::vector<Label> palette_;
  bool is_bilevel_;
  std::vector<Label> labels_;
};

}  // namespace traind
