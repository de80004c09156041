#pragma once

#include <optional>

#include "engine/tensor/type.h"

namespace traind {

// Where a tensor's elements lie in a buffer. The offset and the strides count elements.
struct Layout {
  Shape shape;
  Dims strides;
  int64_t offset = 0;

  static Layout dense(const Shape& shape);
  bool is_dense() const;

  // The strides that read this tensor at each position of `domain`: 0 along the axes that it is broadcast over.
  Dims strides_over(const Shape& domain) const;

  bool operator==(const Layout&) const = default;
};

// NumPy's rule: shapes are aligned at their last axes, and an extent of 1 stretches. Empty if they do not agree.
std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b);

// Whether `from` stretches to exactly `to`.
bool broadcasts_to(const Shape& from, const Shape& to);

}  // namespace traind
