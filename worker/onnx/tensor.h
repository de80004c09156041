#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/graph/graph.h"

namespace traind::onnx {

// A tensor's logical element type.
enum class Element { kFloat, kInteger, kBoolean };

// How the engine holds a computed tensor. A boolean is a float that is 0 or 1.
inline DType dtype_of(Element element) { return element == Element::kInteger ? DType::kI32 : DType::kF32; }

// Maps the number of an ONNX element type to an Element. Returns nothing if the type is not supported.
std::optional<Element> element_of(int64_t type);

using Numbers = std::vector<double>;
using Integers = std::vector<int64_t>;

// A value of an ONNX graph: a constant that is known now, or one that the engine computes. Its shape is ONNX's.
//
// A computed one keeps its axes in whatever order it was made in, so a convolution's result stays channels-last and a
// Transpose moves nothing.
class Tensor {
 public:
  Tensor() = default;

  // `numbers` has one for each element, with the last axis fastest, or one for all.
  static Tensor constant(Element element, const Shape& shape, Numbers numbers);
  static Tensor scalar(double number) { return constant(Element::kFloat, {}, {number}); }
  static Tensor list(const Integers& integers);

  // `data` has the elements of permuted(shape, order) in their order, and any shape. It is cast to dtype_of(element).
  static Tensor computed(Value data, const Shape& shape, const Dims& order, Element element = Element::kFloat);
  // Like computed(), for `data` whose shape is exactly permuted(shape, order).
  static Tensor stored_as(Value data, const Dims& order, Element element = Element::kFloat);

  // An input that is not fed, or what depends on one. An extent that is not known is 0.
  static Tensor absent(Element element = Element::kFloat, const Shape& shape = {}) { return {element, shape}; }

  Element element() const { return element_; }
  const Shape& shape() const { return shape_; }
  int rank() const { return shape_.rank(); }
  // The axes, from the slowest in memory to the fastest.
  const Dims& order() const { return order_; }
  // The position of `axis` in order().
  int position_of(int axis) const;
  // Normalises an axis, counting a negative one from the end. Refuses an axis that is out of range.
  int axis(int64_t axis) const;

  bool is_constant() const { return numbers_ != nullptr; }
  bool is_absent() const { return !is_constant() && !data_; }
  Value data() const { return data_; }
  bool is_same(const Tensor& other) const;

  // at(), numbers() and integers() refuse a tensor that is not constant.
  double at(int64_t index) const;
  Numbers numbers() const;
  // Magnitudes beyond 2^62 are clamped.
  Integers integers() const;
  // The one value of a constant whose elements are all equal. Empty for any other tensor.
  std::optional<double> uniform() const;
  // How many numbers this tensor stores and shares with no other.
  int64_t held() const { return numbers_.use_count() == 1 ? std::ssize(*numbers_) : 0; }

  // Casts a computed tensor, and only relabels a constant.
  Tensor as(Element element) const;
  // reshaped() and transposed() add no node, unless a reshape joins axes that are not adjacent in memory.
  Tensor reshaped(const Shape& shape) const;
  Tensor transposed(const Dims& axes) const;
  // Adds leading axes of extent 1, up to `rank`.
  Tensor with_rank(int rank) const;
  // The tensor with an extent of 1 along each axis that is known only to repeat its elements, as after an Expand.
  Tensor compacted() const;

  // A computed tensor's elements, of the shape permuted(shape(), order).
  Value arranged(const Dims& order) const;
  // A constant's elements at each position of `domain`, which steps through them by `strides`.
  Tensor walked(const Shape& domain, const Dims& strides) const;

 private:
  Tensor(Element element, const Shape& shape) : element_(element), shape_(shape) {}

  const Numbers& stored() const;

  Element element_ = Element::kFloat;
  Shape shape_;
  Dims order_;
  std::shared_ptr<const Numbers> numbers_;
  Value data_;
};

using Tensors = std::vector<Tensor>;

// The element count of a constant of this shape. Refuses more than a graph may hold.
int64_t constant_count(const Shape& shape);

// Refuses a negative extent.
Shape shape_of(const Integers& extents);
// The product of the extents from axis `begin` up to `end`.
int64_t count_between(const Shape& shape, int begin, int end);
Shape with_extent(Shape shape, int axis, int64_t extent);
// `shape` with the axes of `inserted` in the place of `axis`.
Shape with_axes(const Shape& shape, int axis, const Shape& inserted);
Shape without_leading_ones(const Shape& shape);

// 0, 1, 2 and so on.
Dims natural_order(int rank);
Dims with_axis_first(const Dims& order, int axis);
Dims with_axis_last(const Dims& order, int axis);
inline Dims channels_last(int rank) { return with_axis_last(natural_order(rank), 1); }

}  // namespace traind::onnx
