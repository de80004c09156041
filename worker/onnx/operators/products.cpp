#include "base/error.h"
#include "engine/nn/lora.h"
#include "engine/ops/convolution.h"
#include "engine/ops/view.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

Dims with_last_two_swapped(int rank) { return with_axis_last(natural_order(rank), rank - 2); }

// [..., depth] times one [depth, columns]. The rows stay in whatever order they are.
Tensor project(Emitter& emit, const Tensor& a, const Tensor& b) {
  Shape shape = a.shape();
  const Dims order = with_axis_last(a.order(), a.rank() - 1);
  const Value rows = reshape(emit.value(a, order), {count_between(shape, 0, a.rank() - 1), shape.back()});
  shape.back() = b.shape().back();
  const Value matrix = emit.value(b.reshaped({a.shape().back(), shape.back()}), {0, 1});
  return Tensor::computed(adapted_matmul(emit.network(), rows, matrix), shape, order);
}

// A product for each position of the leading axes is a pointwise convolution with a group for each.
Tensor batched_product(Emitter& emit, const Tensor& a, const Tensor& b) {
  const int rank = a.rank();
  const auto leading = [&](const Tensor& x) { return Shape(std::span(x.shape().begin(), rank - 2)); };
  const std::optional<Shape> batch = broadcast_shapes(leading(a), leading(b));
  if (!batch) refuse("the leading axes do not broadcast");
  const auto matrices = [&](int64_t rows, int64_t columns) {
    Shape shape = *batch;
    shape.push_back(rows);
    shape.push_back(columns);
    return shape;
  };
  const int64_t groups = batch->count();
  const int64_t rows = a.shape()[rank - 2];
  const int64_t depth = a.shape().back();
  const int64_t columns = b.shape().back();
  const Dims order = with_axis_first(natural_order(rank), rank - 2);
  const Value x = emit.value(emit.expand(a, matrices(rows, depth)), order);
  const Value filters = emit.value(emit.expand(b, matrices(depth, columns)), with_last_two_swapped(rank));
  const Value y =
      conv(reshape(x, {1, rows, groups * depth}), reshape(filters, {groups * columns, 1, depth}), {.groups = groups});
  return Tensor::computed(y, matrices(rows, columns), order);
}

// As in NumPy, a vector is a matrix for the time of the product.
Tensors matrix_product(const Call& call) {
  const Tensor& a = call.input(0);
  const Tensor& b = call.input(1);
  if (a.rank() == 0 || b.rank() == 0) refuse("a scalar has no matrix product");
  const Tensor result =
      product(call.emit(), a.rank() == 1 ? a.with_rank(2) : a, b.rank() == 1 ? b.reshaped({b.shape()[0], 1}) : b);
  Shape shape(std::span(result.shape().begin(), result.rank() - 2));
  if (a.rank() > 1) shape.push_back(a.shape()[a.rank() - 2]);
  if (b.rank() > 1) shape.push_back(b.shape().back());
  return {result.reshaped(shape)};
}

Tensors general_product(const Call& call) {
  Emitter& emit = call.emit();
  const auto matrix = [&](size_t input, std::string_view flag) {
    const Tensor& x = call.input(input);
    if (x.rank() < 2) refuse("its operands must have two or more axes");
    return call.integer(flag, 0) == 1 ? x.transposed(with_last_two_swapped(x.rank())) : x;
  };
  const auto scaled = [&](const Tensor& x, std::string_view factor) {
    return emit.multiply(x, Tensor::scalar(call.number(factor, 1)));
  };
  const Tensor result = scaled(product(emit, matrix(0, "transA"), matrix(1, "transB")), "alpha");
  return {emit.add(result, scaled(call.input(2, 0), "beta"))};
}

}  // namespace

Tensor product(Emitter& emit, const Tensor& a, const Tensor& b) {
  const int rank = std::max(a.rank(), b.rank());
  if (a.shape().back() != b.shape()[b.rank() - 2])
    refuse("the rows of one are not as long as the columns of the other");
  if (count_between(b.shape(), 0, b.rank() - 2) == 1) return project(emit, a.with_rank(rank), b);
  if (count_between(a.shape(), 0, a.rank() - 2) != 1)
    return batched_product(emit, a.with_rank(rank), b.with_rank(rank));
  const Dims swap = with_last_two_swapped(rank);
  return project(emit, b.with_rank(rank).transposed(swap), a.with_rank(rank).transposed(swap)).transposed(swap);
}

std::vector<Operator> product_operators() {
  return {{"MatMul", matrix_product}, {"Gemm", general_product}, {"Einsum", einstein_sum}};
}

}  // namespace traind::onnx
