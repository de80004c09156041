#include "worker/onnx/tensor.h"

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"

namespace traind::onnx {
namespace {

constexpr int64_t kMostConstantElements = 1 << 26;

Dims without_unit_axes(const Dims& order, const Shape& shape) {
  Dims result;
  for (const int64_t axis : order) {
    if (shape[axis] != 1) result.push_back(axis);
  }
  return result;
}

// The fewest axes before and after a reshape that hold the same elements.
struct Block {
  Integers from;
  Integers to;
  int position = -1;  // Of its fastest axis in memory.
};

std::vector<Block> blocks_of(const Tensor& tensor, const Shape& to) {
  const Shape& from = tensor.shape();
  std::vector<Block> blocks(1);
  int64_t taken = 1;
  int64_t given = 1;
  for (int source = 0, target = 0; source < from.rank() || target < to.rank();) {
    const bool gives = target < to.rank() && (to[target] == 1 || given < taken);
    if (!gives && from[source] != 1 && taken == given && taken > 1) blocks.emplace_back();
    Block& block = blocks.back();
    if (gives) {
      given *= to[target];
      block.to.push_back(target++);
    } else {
      if (from[source] != 1) block.position = std::max(block.position, tensor.position_of(source));
      taken *= from[source];
      block.from.push_back(source++);
    }
  }
  return blocks;
}

bool repeats_along(const Tensor& constant, int axis) {
  if (constant.uniform()) return true;
  const Shape& shape = constant.shape();
  const int64_t inner = count_between(shape, axis + 1, shape.rank());
  for (int64_t index = inner, count = shape.count(); index < count; ++index) {
    if (index / inner % shape[axis] > 0 && constant.at(index) != constant.at(index - inner)) return false;
  }
  return true;
}

Tensor compacted_constant(const Tensor& constant) {
  Shape shape = constant.shape();
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] > 1 && repeats_along(constant, axis)) shape[axis] = 1;
  }
  return shape == constant.shape() ? constant : constant.walked(shape, Layout::dense(constant.shape()).strides);
}

Tensor before_broadcast(const Tensor& tensor) {
  const Value data = tensor.data();
  const Node& node = data.graph().node(data.graph().producer(data.id()));
  const auto* elementwise = std::any_cast<Elementwise>(&node.attributes);
  if (elementwise == nullptr || elementwise->scalar != ScalarOp::kCopy) return tensor;
  const Value source(data.graph(), node.inputs[0]);
  if (source.shape().count() == data.shape().count()) return tensor;
  // The axes of the two agree but for those of extent 1, unless a reshape has joined or split some since.
  const Dims strides = Layout::dense(source.shape()).strides_over(data.shape());
  Shape shape = tensor.shape();
  int place = 0;
  for (const int64_t axis : without_unit_axes(tensor.order(), tensor.shape())) {
    while (data.shape()[place] == 1) ++place;
    if (data.shape()[place] != shape[axis]) return tensor;
    if (strides[place++] == 0) shape[axis] = 1;
  }
  return before_broadcast(Tensor::computed(source, shape, tensor.order(), tensor.element()));
}

}  // namespace

Tensor Tensor::constant(Element element, const Shape& shape, Numbers numbers) {
  if (std::ssize(numbers) != shape.count() && numbers.size() != 1) {
    refuse("a tensor of shape {} has {} elements", to_string(shape), numbers.size());
  }
  if (!numbers.empty() && std::ranges::count(numbers, numbers[0]) == std::ssize(numbers)) numbers = {numbers[0]};
  Tensor tensor;
  tensor.element_ = element;
  tensor.shape_ = shape;
  tensor.order_ = natural_order(shape.rank());
  tensor.numbers_ = std::make_shared<const Numbers>(std::move(numbers));
  return tensor;
}

Tensor Tensor::list(const Integers& integers) {
  return constant(Element::kInteger, {std::ssize(integers)}, {integers.begin(), integers.end()});
}

Tensor Tensor::computed(Value data, const Shape& shape, const Dims& order, Element element) {
  Tensor tensor;
  tensor.element_ = element;
  tensor.shape_ = shape;
  tensor.order_ = order;
  tensor.data_ = cast(data, dtype_of(element));
  return tensor;
}

Tensor Tensor::stored_as(Value data, const Dims& order, Element element) {
  return computed(data, permuted(data.shape(), inverse_order(order)), order, element);
}

int Tensor::position_of(int axis) const { return static_cast<int>(std::ranges::find(order_, axis) - order_.begin()); }

int Tensor::axis(int64_t axis) const {
  if (axis < -rank() || axis >= rank()) refuse("a tensor of shape {} has no axis {}", to_string(shape_), axis);
  return static_cast<int>(axis < 0 ? axis + rank() : axis);
}

bool Tensor::is_same(const Tensor& other) const {
  return numbers_ == other.numbers_ && data_.id() == other.data_.id() && shape_ == other.shape_ &&
         order_ == other.order_;
}

const Numbers& Tensor::stored() const {
  if (!numbers_) refuse("a size or a setting depends on the data, and traind must know it before training");
  return *numbers_;
}

double Tensor::at(int64_t index) const {
  // Counting the shape's elements would take most of the time of folding.
  if (numbers_ && numbers_->size() > 1 && index < std::ssize(*numbers_)) return (*numbers_)[index];
  if (index >= shape_.count()) refuse("a tensor of shape {} has no element {}", to_string(shape_), index);
  return stored().front();
}

Numbers Tensor::numbers() const {
  return stored().size() == 1 ? Numbers(constant_count(shape_), stored()[0]) : stored();
}

Integers Tensor::integers() const {
  Integers result;
  for (const double number : numbers()) {
    result.push_back(static_cast<int64_t>(std::fmax(std::fmin(number, 0x1p62), -0x1p62)));
  }
  return result;
}

std::optional<double> Tensor::uniform() const {
  return numbers_ && numbers_->size() == 1 ? std::optional(numbers_->front()) : std::nullopt;
}

Tensor Tensor::as(Element element) const {
  Tensor result = *this;
  result.element_ = element;
  if (data_) result.data_ = cast(data_, dtype_of(element));
  return result;
}

Tensor Tensor::reshaped(const Shape& shape) const {
  if (shape.count() != shape_.count())
    refuse("a tensor of shape {} cannot become {}", to_string(shape_), to_string(shape));
  if (shape == shape_) return *this;
  Tensor result = *this;
  result.shape_ = shape;
  result.order_ = natural_order(shape.rank());
  if (is_constant()) return result;

  std::vector<Block> blocks = blocks_of(*this, shape);
  std::ranges::sort(blocks, {}, &Block::position);
  Dims gathered;
  result.order_ = {};
  for (const Block& block : blocks) {
    for (const int64_t axis : block.from) gathered.push_back(axis);
    for (const int64_t axis : block.to) result.order_.push_back(axis);
  }
  if (without_unit_axes(gathered, shape_) != without_unit_axes(order_, shape_)) result.data_ = arranged(gathered);
  return result;
}

Tensor Tensor::transposed(const Dims& axes) const {
  if (!std::ranges::is_permutation(axes, order_)) refuse("{} is no order of {} axes", to_string(axes), rank());
  if (is_constant()) return walked(permuted(shape_, axes), permuted(Layout::dense(shape_).strides, axes));
  return computed(data_, permuted(shape_, axes), permuted(inverse_order(axes), order_), element_);
}

Tensor Tensor::with_rank(int rank) const {
  Tensor result = *this;
  result.shape_ = Shape::filled(rank - this->rank(), 1);
  result.order_ = natural_order(rank - this->rank());
  for (int axis = 0; axis < this->rank(); ++axis) {
    result.shape_.push_back(shape_[axis]);
    result.order_.push_back(order_[axis] + rank - this->rank());
  }
  return result;
}

Tensor Tensor::compacted() const { return is_constant() ? compacted_constant(*this) : before_broadcast(*this); }

Value Tensor::arranged(const Dims& order) const {
  if (without_unit_axes(order, shape_) == without_unit_axes(order_, shape_)) {
    return reshape(data_, permuted(shape_, order));
  }
  return permute(reshape(data_, permuted(shape_, order_)), permuted(inverse_order(order_), order));
}

Tensor Tensor::walked(const Shape& domain, const Dims& strides) const {
  if (uniform()) return constant(element_, domain, stored());
  Numbers result(constant_count(domain));
  Dims position = Dims::filled(domain.rank(), 0);
  int64_t offset = 0;
  for (double& number : result) {
    number = stored()[offset];
    for (int axis = domain.rank() - 1; axis >= 0; --axis) {
      offset += strides[axis];
      if (++position[axis] < domain[axis]) break;
      offset -= strides[axis] * std::exchange(position[axis], 0);
    }
  }
  return constant(element_, domain, std::move(result));
}

int64_t constant_count(const Shape& shape) {
  if (shape.count() > kMostConstantElements) {
    refuse("a constant of shape {} has over {} elements, which is the limit", to_string(shape), kMostConstantElements);
  }
  return shape.count();
}

Shape shape_of(const Integers& extents) {
  const Shape shape(extents);
  if (std::ranges::any_of(shape, [](int64_t extent) { return extent < 0; })) refuse("{} is no shape", to_string(shape));
  return shape;
}

int64_t count_between(const Shape& shape, int begin, int end) {
  return Shape(std::span(shape.begin() + begin, shape.begin() + end)).count();
}

Shape with_extent(Shape shape, int axis, int64_t extent) {
  shape[axis] = extent;
  return shape;
}

Shape with_axes(const Shape& shape, int axis, const Shape& inserted) {
  Shape result;
  for (int other = 0; other < shape.rank(); ++other) {
    for (const int64_t extent : other == axis ? inserted : Shape{shape[other]}) result.push_back(extent);
  }
  return result;
}

Shape without_leading_ones(const Shape& shape) {
  return Shape(std::span(std::ranges::find_if(shape, [](int64_t extent) { return extent != 1; }), shape.end()));
}

Dims natural_order(int rank) {
  Dims order;
  while (order.rank() < rank) order.push_back(order.rank());
  return order;
}

Dims with_axis_first(const Dims& order, int axis) {
  Dims result{axis};
  for (const int64_t other : order) {
    if (other != axis) result.push_back(other);
  }
  return result;
}

Dims with_axis_last(const Dims& order, int axis) {
  Dims result;
  for (const int64_t other : order) {
    if (other != axis) result.push_back(other);
  }
  result.push_back(axis);
  return result;
}

}  // namespace traind::onnx
