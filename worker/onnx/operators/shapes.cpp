// Constants, masks, and the operators that change a shape and keep every element.

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

Tensors constant(const Call& call) {
  const auto& attributes = call.operation().numbers;
  if (attributes.size() != 1) refuse("it must have one value, of numbers");
  return {attributes.begin()->second};
}

Tensors constant_of_shape(const Call& call) {
  const Tensor fill = call.has("value") ? call.attribute("value") : Tensor::scalar(0);
  return {Tensor::constant(fill.element(), shape_of(call.input(0).integers()), {fill.at(0)})};
}

Tensors range(const Call& call) {
  const double start = call.input(0).at(0);
  const double step = call.input(2).at(0);
  const double count = std::fmin(std::fmax(std::ceil((call.input(1).at(0) - start) / step), 0), 0x1p40);
  Numbers numbers(constant_count({static_cast<int64_t>(count)}));
  for (size_t index = 0; index < numbers.size(); ++index) numbers[index] = start + step * index;
  const Shape shape{std::ssize(numbers)};
  return {Tensor::constant(call.input(0).element(), shape, std::move(numbers))};
}

// For a matrix of this shape: how far each element lies to the right of the diagonal.
Tensor past_diagonal(Emitter& emit, const Shape& shape) {
  if (shape.rank() < 2) refuse("it needs two or more axes");
  return emit.add(positions(shape.back(), 1, 2),
                  emit.multiply(positions(shape[shape.rank() - 2], 0, 2), whole_number(-1)));
}

Tensors triangle(const Call& call) {
  Emitter& emit = call.emit();
  const Tensor& x = call.input(0);
  if (x.shape().count() == 0) return {x};
  const Tensor places = past_diagonal(emit, x.shape());
  const Tensor diagonal = call.input(1, 0).reshaped({});
  const Tensor is_cut = call.integer("upper", 1) == 1 ? emit.greater(diagonal, places) : emit.greater(places, diagonal);
  return {emit.select(is_cut, Tensor::scalar(0).as(x.element()), x)};
}

Tensors identity_matrix(const Call& call) {
  const Tensor& like = call.input(0);
  const Element element =
      call.has("dtype") ? element_of(call.integer("dtype")).value_or(Element::kFloat) : like.element();
  return {call.emit().equal(past_diagonal(call.emit(), like.shape()), whole_number(call.integer("k", 0))).as(element)};
}

Tensors places_of_nonzeros(const Call& call) {
  const Tensor& x = call.input(0);
  if (!x.is_constant()) {
    refuse("the size of its result depends on the data; in place of x[mask], multiply by the mask or use torch.where");
  }
  const Numbers numbers = x.numbers();
  const int64_t count = std::ssize(numbers) - std::ranges::count(numbers, 0);
  const Shape shape{x.rank(), count};
  Numbers places;
  places.reserve(constant_count(shape));
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t inner = count_between(x.shape(), axis + 1, x.rank());
    for (int64_t index = 0; index < std::ssize(numbers); ++index) {
      const int64_t place = index / inner % x.shape()[axis];
      if (numbers[index] != 0) places.push_back(static_cast<double>(place));
    }
  }
  return {Tensor::constant(Element::kInteger, shape, std::move(places))};
}

Tensors extents(const Call& call) {
  const Shape& shape = call.input(0).shape();
  const int64_t rank = shape.rank();
  const auto bound = [&](int64_t axis) { return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank); };
  const int64_t begin = bound(call.integer("start", 0));
  const int64_t end = std::max(begin, bound(call.integer("end", rank)));
  return {Tensor::list({shape.begin() + begin, shape.begin() + end})};
}

Tensors reshape(const Call& call) {
  const Tensor& x = call.input(0);
  Integers wanted = call.input(1).integers();
  for (size_t axis = 0; axis < wanted.size(); ++axis) {
    if (wanted[axis] == 0 && call.integer("allowzero", 0) == 0) wanted[axis] = x.shape()[x.axis(axis)];
  }
  if (const auto open = std::ranges::find(wanted, -1); open != wanted.end()) {
    *open = 1;
    *open = x.shape().count() / std::max<int64_t>(shape_of(wanted).count(), 1);
  }
  return {x.reshaped(shape_of(wanted))};
}

Tensors flatten(const Call& call) {
  const Tensor& x = call.input(0);
  const int64_t given = call.integer("axis", 1);
  const int axis = given == x.rank() ? x.rank() : x.axis(given);
  return {x.reshaped({count_between(x.shape(), 0, axis), count_between(x.shape(), axis, x.rank())})};
}

Tensors squeeze(const Call& call) {
  const Tensor& x = call.input(0);
  const Integers axes = call.list("axes", 1);
  const std::vector<bool> is_named = axes_among(x, axes);
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.shape()[axis] != 1 || !(axes.empty() || is_named[axis])) shape.push_back(x.shape()[axis]);
  }
  return {x.reshaped(shape)};
}

Tensors unsqueeze(const Call& call) {
  const Tensor& x = call.input(0);
  const Integers axes = call.list("axes", 1);
  const std::vector<bool> is_new = axes_among(x.with_rank(x.rank() + std::ssize(axes)), axes);
  Shape shape;
  for (int source = 0; const bool is_added : is_new) shape.push_back(is_added ? 1 : x.shape()[x.axis(source++)]);
  return {x.reshaped(shape)};
}

Tensors transpose(const Call& call) {
  const Tensor& x = call.input(0);
  Integers reversed;
  for (int axis = x.rank() - 1; axis >= 0; --axis) reversed.push_back(axis);
  return {x.transposed(Dims(call.integers("perm", reversed)))};
}

Tensors tile(const Call& call) {
  Tensor x = call.input(0);
  const Shape repeats = shape_of(call.input(1).integers());
  if (repeats.rank() != x.rank()) refuse("it needs a count for each of {} axes", x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis] != 1) x = repeated(call.emit(), x, axis, repeats[axis], 1);
  }
  return {x};
}

int64_t block_size(const Call& call) {
  const int64_t block = call.integer("blocksize");
  if (call.input(0).rank() != 4 || block < 1 || block > 1 << 15) refuse("it needs N,C,H,W and a blocksize that fits");
  return block;
}

Tensors depth_to_space(const Call& call) {
  const int64_t block = block_size(call);
  const Tensor& x = call.input(0);
  const Shape& in = x.shape();
  const int64_t channels = in[1] / (block * block);
  const Tensor moved = call.text("mode", "DCR") == "DCR"
                           ? x.reshaped({in[0], block, block, channels, in[2], in[3]}).transposed({0, 3, 4, 1, 5, 2})
                           : x.reshaped({in[0], channels, block, block, in[2], in[3]}).transposed({0, 1, 4, 2, 5, 3});
  return {moved.reshaped({in[0], channels, in[2] * block, in[3] * block})};
}

Tensors space_to_depth(const Call& call) {
  const int64_t block = block_size(call);
  const Shape& in = call.input(0).shape();
  const Tensor blocks = call.input(0).reshaped({in[0], in[1], in[2] / block, block, in[3] / block, block});
  const Dims order = call.text("mode", "DCR") == "DCR" ? Dims{0, 3, 5, 1, 2, 4} : Dims{0, 1, 3, 5, 2, 4};
  return {blocks.transposed(order).reshaped({in[0], in[1] * block * block, in[2] / block, in[3] / block})};
}

}  // namespace

Tensor positions(int64_t count, int axis, int rank) {
  const Shape shape = with_extent(Shape::filled(rank, 1), axis, count);
  Numbers numbers(constant_count(shape));
  std::iota(numbers.begin(), numbers.end(), 0);
  return Tensor::constant(Element::kInteger, shape, std::move(numbers));
}

std::vector<bool> axes_among(const Tensor& x, const Integers& axes) {
  std::vector<bool> among(x.rank());
  for (const int64_t axis : axes) among[x.axis(axis)] = true;
  return among;
}

Tensor repeated(Emitter& emit, const Tensor& x, int axis, int64_t wholes, int64_t each) {
  Shape single;
  Shape several;
  for (int other = 0; other < x.rank(); ++other) {
    const int64_t extent = x.shape()[other];
    for (const int64_t part : other == axis ? Dims{1, extent, 1} : Dims{extent}) single.push_back(part);
    for (const int64_t part : other == axis ? Dims{wholes, extent, each} : Dims{extent}) several.push_back(part);
  }
  Shape shape = x.shape();
  shape[axis] = Shape{wholes, shape[axis], each}.count();
  if (x.is_constant()) return emit.expand(x.reshaped(single), several).reshaped(shape);
  // The copies take the axis's place in memory, so joining them moves nothing.
  Dims order;
  for (const int64_t other : x.order()) {
    for (const int64_t part : other == axis ? Dims{0, 1, 2} : Dims{other < axis ? 0 : 2}) order.push_back(other + part);
  }
  return emit.expand(Tensor::computed(x.data(), single, order, x.element()), several).reshaped(shape);
}

std::vector<Operator> shape_operators() {
  using C = const Call&;
  return {
      {"Constant", constant},
      {"ConstantOfShape", constant_of_shape, {0}},
      {"Range", range, {0, 1, 2}},
      {"EyeLike", identity_matrix, {}, {0}},
      {"Trilu", triangle, {1}},
      {.type = "NonZero", .lower = places_of_nonzeros, .folded = {0}},
      {"Shape", extents, {}, {0}},
      {"Size", [](C c) { return Tensors{Tensor::list({c.input(0).shape().count()}).reshaped({})}; }, {}, {0}},
      {"Identity", [](C c) { return Tensors{c.input(0)}; }},
      {"Reshape", reshape, {1}},
      {"Flatten", flatten},
      {"Squeeze", squeeze, {1}},
      {"Unsqueeze", unsqueeze, {1}},
      {"Transpose", transpose},
      {"Expand", [](C c) { return Tensors{c.emit().expand(c.input(0), shape_of(c.input(1).integers()))}; }, {1}},
      {"Tile", tile, {1}},
      {"DepthToSpace", depth_to_space},
      {"SpaceToDepth", space_to_depth},
  };
}

}  // namespace traind::onnx
