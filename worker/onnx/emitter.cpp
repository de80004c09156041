#include "worker/onnx/emitter.h"

#include <xxhash.h>

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/gather.h"
#include "engine/ops/integer.h"
#include "engine/ops/matmul.h"
#include "engine/ops/view.h"

namespace traind::onnx {
namespace {

// The most slices that a concat is made of, or that a tensor is split into.
constexpr int64_t kMostSlices = 16;
// The most elements that a constant is expanded to on the host. A mask for a whole batch can have far more.
constexpr int64_t kMostExpanded = 1 << 20;

Dims leading_order(const Tensors& tensors, int rank) {
  const auto weight = [](const Tensor& tensor) { return tensor.is_constant() ? 0 : tensor.shape().count(); };
  return std::ranges::max_element(tensors, {}, weight)->with_rank(rank).order();
}

Shape joint_shape(const Shape& a, const Shape& b) {
  const std::optional<Shape> shape = broadcast_shapes(a, b);
  if (!shape) refuse("the shapes {} and {} do not broadcast", to_string(a), to_string(b));
  // broadcast_shapes() takes the larger extent, and only constants can be empty.
  return a.count() == 0 ? a : b.count() == 0 ? b : *shape;
}

Tensor stretched(const Tensor& constant, const Shape& shape) {
  return constant.walked(shape, Layout::dense(constant.shape()).strides_over(shape));
}

Tensor fold(const Formula& formula, Tensors operands, const Shape& shape, Element element) {
  for (Tensor& operand : operands) {
    if (operand.shape() != shape) operand = stretched(operand, shape);
  }
  Numbers arguments(operands.size());
  std::vector<size_t> varying;
  for (size_t i = 0; i < operands.size(); ++i) {
    const std::optional<double> same = operands[i].uniform();
    same ? void(arguments[i] = *same) : varying.push_back(i);
  }
  Numbers result(varying.empty() ? std::min<int64_t>(shape.count(), 1) : shape.count());
  for (int64_t index = 0; index < std::ssize(result); ++index) {
    for (const size_t i : varying) arguments[i] = operands[i].at(index);
    const double exact = formula.fold(arguments.data());
    result[index] = element == Element::kFloat ? static_cast<float>(exact) : std::trunc(exact);
  }
  return Tensor::constant(element, shape, std::move(result));
}

Tensor take_constant(const Tensor& tensor, int axis, const Integers& indices) {
  const Shape shape = with_extent(tensor.shape(), axis, std::ssize(indices));
  if (tensor.uniform()) return Tensor::constant(tensor.element(), shape, {*tensor.uniform()});
  const int64_t inner = count_between(shape, axis + 1, shape.rank());
  Numbers result(constant_count(shape));
  for (int64_t index = 0; index < std::ssize(result); ++index) {
    const int64_t row = index / inner;
    const int64_t source = row / shape[axis] * tensor.shape()[axis] + indices[row % shape[axis]];
    result[index] = tensor.at(source * inner + index % inner);
  }
  return Tensor::constant(tensor.element(), shape, std::move(result));
}

Tensor concat_constants(const Tensors& parts, int axis, const Shape& shape) {
  Numbers result;
  result.reserve(constant_count(shape));
  for (int64_t row = 0; row < count_between(shape, 0, axis); ++row) {
    for (const Tensor& part : parts) {
      const int64_t length = count_between(part.shape(), axis, shape.rank());
      for (int64_t index = 0; index < length; ++index) result.push_back(part.at(row * length + index));
    }
  }
  return Tensor::constant(parts[0].element(), shape, std::move(result));
}

}  // namespace

Value Emitter::value(const Tensor& tensor, const Dims& order) {
  if (!tensor.is_constant()) return tensor.arranged(order);
  const Shape shape = permuted(tensor.shape(), order);
  if (shape.count() == 0) refuse("a tensor of shape {} has no elements to compute with", to_string(tensor.shape()));
  if (tensor.uniform()) return broadcast(operand(tensor, order), shape);

  Numbers numbers = tensor.transposed(order).numbers();
  if (tensor.element() != Element::kInteger) return stored(shape, numbers);
  if (std::ranges::all_of(numbers, is_small_integer)) return cast(stored(shape, numbers), DType::kI32);
  // State is fp32, so larger integers are stored as two digits.
  constexpr double kBase = 1 << 16;
  Numbers high;
  for (double& number : numbers) {
    if (std::isnan(number) || number < INT32_MIN || number > INT32_MAX)
      refuse("{} is not an integer of 32 bits", number);
    high.push_back(std::trunc(number / kBase));
    number -= high.back() * kBase;
  }
  const Value upper = cast(stored(shape, high), DType::kI32) * kBase;
  return upper + cast(stored(shape, numbers), DType::kI32);
}

Value Emitter::stored(const Shape& shape, const Numbers& numbers) {
  std::vector<float> contents(numbers.begin(), numbers.end());
  const std::string name = fmt::format("constant{}.{:016x}", to_string(shape),
                                       XXH3_64bits(contents.data(), contents.size() * sizeof(float)));
  Value& known = constants_[name];
  if (!known) {
    known = network_.state.declare(
        network_.graph, {name, shape, StateRole::kConstant, {}, false, [all = std::move(contents)] { return all; }});
  }
  return known;
}

Value Emitter::operand(const Tensor& tensor, const Dims& order) {
  if (tensor.uniform()) return constant(network_.graph, *tensor.uniform(), dtype_of(tensor.element()));
  const Tensor whole = tensor.with_rank(order.rank());
  // A view would come between nodes that can fuse.
  const bool is_ready =
      !whole.is_constant() && (whole.order() == order || without_leading_ones(whole.data().shape()).rank() <= 1) &&
      without_leading_ones(whole.data().shape()) == without_leading_ones(permuted(whole.shape(), order));
  return is_ready ? whole.data() : value(whole, order);
}

Tensor Emitter::map(const Formula& formula, const Tensors& operands) {
  Shape shape;
  for (const Tensor& one : operands) shape = joint_shape(shape, one.shape());
  const Element element = formula.result.value_or(operands.back().element());
  if (formula.fold != nullptr && std::ranges::all_of(operands, &Tensor::is_constant)) {
    if (shape.count() <= kMostExpanded) return fold(formula, operands, shape, element);
    Tensors few;
    Shape least;
    for (const Tensor& one : operands) least = joint_shape(least, few.emplace_back(one.compacted()).shape());
    return expand(fold(formula, few, least, element), shape);
  }
  if (shape.count() == 0) refuse("a tensor of shape {} has no elements to compute with", to_string(shape));
  const Dims order = leading_order(operands, shape.rank());
  Values values;
  const bool has_floats = std::ranges::count(operands, Element::kFloat, &Tensor::element) > 0;
  for (const Tensor& one : operands) values.push_back(operand(has_floats ? one.as(Element::kFloat) : one, order));
  const Value result = formula.emit(values);
  const bool is_whole = result.shape().count() == shape.count();
  return Tensor::computed(is_whole ? result : broadcast(result, permuted(shape, order)), shape, order, element);
}

Tensor Emitter::add(const Tensor& a, const Tensor& b) {
  if (b.uniform() == 0.0 && broadcasts_to(b.shape(), a.shape())) return a;
  return map({[](const double* x) { return x[0] + x[1]; }, [](const Values& x) { return x[0] + x[1]; }}, {a, b});
}

Tensor Emitter::multiply(const Tensor& a, const Tensor& b) {
  if (b.uniform() == 1.0 && broadcasts_to(b.shape(), a.shape())) return a;
  return map({[](const double* x) { return x[0] * x[1]; }, [](const Values& x) { return x[0] * x[1]; }}, {a, b});
}

Tensor Emitter::greater(const Tensor& a, const Tensor& b) {
  return map({[](const double* x) -> double { return x[0] > x[1]; },
              [](const Values& x) { return traind::greater(x[0], x[1]); }, Element::kBoolean},
             {a, b});
}

Tensor Emitter::equal(const Tensor& a, const Tensor& b) {
  return map({[](const double* x) -> double { return x[0] == x[1]; },
              [](const Values& x) { return traind::equal(x[0], x[1]); }, Element::kBoolean},
             {a, b});
}

Tensor Emitter::select(const Tensor& condition, const Tensor& if_true, const Tensor& if_false) {
  return map({[](const double* x) { return x[0] != 0 ? x[1] : x[2]; },
              [](const Values& x) { return traind::select(x[0], x[1], x[2]); }},
             {condition, if_true, if_false});
}

Tensor Emitter::expand(const Tensor& tensor, const Shape& shape) {
  const Shape whole = joint_shape(tensor.shape(), shape);
  const bool is_cheap = tensor.uniform() || whole.count() <= std::max(kMostExpanded, tensor.shape().count());
  if (tensor.is_constant() && is_cheap) return stretched(tensor, whole);
  if (whole.count() == 0) return Tensor::constant(tensor.element(), whole, {});
  if (whole.count() == tensor.shape().count()) return tensor.with_rank(whole.rank());
  const Dims order = tensor.with_rank(whole.rank()).order();
  return Tensor::stored_as(broadcast(operand(tensor, order), permuted(whole, order)), order, tensor.element());
}

Tensor Emitter::concat(Tensors parts, int axis) {
  Shape shape = with_extent(parts[0].shape(), axis, 0);
  for (const Tensor& part : parts) {
    if (part.rank() != shape.rank() || with_extent(part.shape(), axis, shape[axis]) != shape) {
      refuse("the shapes {} and {} may differ only along axis {}", to_string(parts[0].shape()), to_string(part.shape()),
             axis);
    }
    shape[axis] += part.shape()[axis];
  }
  if (shape.count() == 0) return Tensor::constant(parts[0].element(), shape, {});
  std::erase_if(parts, [](const Tensor& part) { return part.shape().count() == 0; });
  if (parts.size() == 1) return parts[0];
  if (std::ranges::all_of(parts, &Tensor::is_constant)) return concat_constants(parts, axis, shape);

  const Dims order = leading_order(parts, shape.rank());
  Values values;
  for (const Tensor& part : parts) values.push_back(value(part.as(parts[0].element()), order));
  return Tensor::stored_as(traind::concat(values, inverse_order(order)[axis]), order, parts[0].element());
}

Tensor Emitter::slice(const Tensor& tensor, int axis, int64_t begin, int64_t length) {
  const int64_t extent = tensor.shape()[axis];
  if (begin < 0 || length < 0 || length > extent - begin) {
    refuse("axis {} of {} has no {} elements from {}", axis, to_string(tensor.shape()), length, begin);
  }
  if (length == extent) return tensor;
  if (length == 0) return Tensor::constant(tensor.element(), with_extent(tensor.shape(), axis, 0), {});
  if (tensor.is_constant()) {
    Integers indices(constant_count({length}));
    std::iota(indices.begin(), indices.end(), begin);
    return take_constant(tensor, axis, indices);
  }
  const int position = tensor.position_of(axis);
  const auto part = [&](Value data) { return Tensor::stored_as(data, tensor.order(), tensor.element()); };
  if (extent % length != 0 || begin % length != 0 || extent / length > kMostSlices) {
    return part(traind::slice(value(tensor), position, begin, length));
  }
  // Equal parts, such as queries, keys and values, share one split, so that their gradients meet in one concat.
  Integers key{tensor.data().id(), position, length};
  for (const int64_t other : permuted(tensor.shape(), tensor.order())) key.push_back(other);
  Values& parts = splits_[key];
  if (parts.empty()) parts = split(value(tensor), position, static_cast<int>(extent / length));
  return part(parts[begin / length]);
}

Tensor Emitter::take_evenly(const Tensor& tensor, int axis, int64_t begin, int64_t step, int64_t count) {
  const int64_t extent = tensor.shape()[axis];
  if (step == 1 || count == 1) return slice(tensor, axis, begin, count);
  if (step * count > extent) {
    return concat(
        {take_evenly(tensor, axis, begin, step, count - 1), slice(tensor, axis, begin + step * (count - 1), 1)}, axis);
  }
  const int64_t start = std::min(begin, extent - step * count);
  Shape groups;
  for (int other = 0; other < tensor.rank(); ++other) {
    groups.push_back(other == axis ? count : tensor.shape()[other]);
    if (other == axis) groups.push_back(step);
  }
  const Tensor grouped = slice(tensor, axis, start, step * count).reshaped(groups);
  return slice(grouped, axis + 1, begin - start, 1).reshaped(with_extent(tensor.shape(), axis, count));
}

Tensor Emitter::take(const Tensor& tensor, int axis, const Integers& indices) {
  const int64_t extent = tensor.shape()[axis];
  for (const int64_t index : indices) {
    if (index < 0 || index >= extent) refuse("axis {} of {} has no element {}", axis, to_string(tensor.shape()), index);
  }
  if (indices.empty()) return slice(tensor, axis, 0, 0);
  if (tensor.is_constant()) return take_constant(tensor, axis, indices);

  const int64_t step = indices.size() > 1 ? indices[1] - indices[0] : 1;
  const auto breaks = [](int64_t step) { return [step](int64_t a, int64_t b) { return b - a != step; }; };
  if (step > 0 && std::ranges::adjacent_find(indices, breaks(step)) == indices.end()) {
    return take_evenly(tensor, axis, indices[0], step, std::ssize(indices));
  }
  std::vector<std::pair<int64_t, int64_t>> runs;
  for (const int64_t index : indices) {
    if (runs.empty() || index != runs.back().first + runs.back().second) runs.emplace_back(index, 0);
    ++runs.back().second;
  }
  if (std::ssize(runs) <= kMostSlices) {
    Tensors parts;
    for (const auto& [begin, length] : runs) parts.push_back(slice(tensor, axis, begin, length));
    return concat(parts, axis);
  }
  return gather(tensor, axis, Tensor::list(indices));
}

// The axes of the indices take the place of `axis` in memory too, so neither operand is moved.
Tensor Emitter::gather(const Tensor& table, int axis, const Tensor& indices) {
  Dims order;
  for (const int64_t other : table.order()) {
    if (other != axis) order.push_back(other < axis ? other : other + indices.rank() - 1);
    for (const int64_t own : other == axis ? indices.order() : Dims()) order.push_back(axis + own);
  }
  const Value places = value(indices);
  return Tensor::stored_as(traind::gather(value(table), places, table.position_of(axis)), order, table.element());
}

Tensor Emitter::pad(const Tensor& tensor, int axis, int64_t before, int64_t after, const Tensor& fill) {
  const auto margin = [&](int64_t count) {
    return expand(fill, with_extent(tensor.shape(), axis, std::max<int64_t>(count, 0))).as(tensor.element());
  };
  const int64_t skipped = std::max<int64_t>(-before, 0);
  const Tensor kept = slice(tensor, axis, skipped, tensor.shape()[axis] - skipped + std::min<int64_t>(after, 0));
  return before <= 0 && after <= 0 ? kept : concat({margin(before), kept, margin(after)}, axis);
}

// In both cases the innermost axis stays innermost, which keeps the copies cheap.
Tensor Emitter::mix(const Tensor& tensor, int axis, Value matrix) {
  const int64_t extent = tensor.shape()[axis];
  const int64_t rest = tensor.shape().count() / extent;
  const Shape shape = with_extent(tensor.shape(), axis, matrix.shape()[0]);
  if (tensor.order().back() == axis) {
    return Tensor::computed(matmul(reshape(value(tensor), {rest, extent}), transpose(matrix)), shape, tensor.order());
  }
  const Dims order = with_axis_first(tensor.order(), axis);
  const Tensor mixed = Tensor::computed(matmul(matrix, reshape(value(tensor, order), {extent, rest})), shape, order);
  return Tensor::stored_as(mixed.arranged(tensor.order()), tensor.order());
}

}  // namespace traind::onnx
