#include "engine/tensor/layout.h"

namespace traind {

Layout Layout::dense(const Shape& shape) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return {shape, strides};
}

bool Layout::is_dense() const { return strides_over(shape) == dense(shape).strides_over(shape); }

Dims Layout::strides_over(const Shape& domain) const {
  Dims result = Dims::filled(domain.rank(), 0);
  for (int own = shape.rank() - 1, axis = domain.rank() - 1; own >= 0 && axis >= 0; --own, --axis) {
    if (shape[own] != 1) result[axis] = strides[own];
  }
  return result;
}

std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b) {
  if (a.rank() < b.rank()) return broadcast_shapes(b, a);
  Shape result = a;
  for (int axis = 0; axis < b.rank(); ++axis) {
    int64_t& extent = result[a.rank() - b.rank() + axis];
    if (extent != b[axis] && extent != 1 && b[axis] != 1) return std::nullopt;
    extent = std::max(extent, b[axis]);
  }
  return result;
}

bool broadcasts_to(const Shape& from, const Shape& to) { return broadcast_shapes(from, to) == to; }

}  // namespace traind
