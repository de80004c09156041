#pragma once

#include <functional>
#include <map>

#include "engine/nn/scope.h"
#include "worker/onnx/tensor.h"

namespace traind::onnx {

// What an elementwise operator does to constants, and to the engine's values. Without `fold`, the engine does both.
// If any operand is a float, `emit` gets the integers among them as floats too.
struct Formula {
  double (*fold)(const double* operands) = nullptr;
  std::function<Value(const Values& operands)> emit;
  // The result's element type. If it is unset, the result has the type of the last operand.
  std::optional<Element> result;
};

// The building blocks of the operators. Each folds constants, and otherwise adds nodes to the network's graph. A result
// keeps the axis order of its largest computed operand.
class Emitter {
 public:
  explicit Emitter(Network& network) : network_(network) {}

  Network& network() const { return network_; }

  // Returns the tensor as a graph value of the shape permuted(shape, order). A constant becomes state, once.
  Value value(const Tensor& tensor, const Dims& order);
  Value value(const Tensor& tensor) { return value(tensor, tensor.order()); }
  // Like value(), for an operand broadcast against one of that order. The result may lack leading axes of extent 1.
  Value operand(const Tensor& tensor, const Dims& order);

  Tensor map(const Formula& formula, const Tensors& operands);
  Tensor add(const Tensor& a, const Tensor& b);
  Tensor multiply(const Tensor& a, const Tensor& b);
  Tensor greater(const Tensor& a, const Tensor& b);
  Tensor equal(const Tensor& a, const Tensor& b);
  Tensor select(const Tensor& condition, const Tensor& if_true, const Tensor& if_false);
  // A constant stays one, unless the result is large.
  Tensor expand(const Tensor& tensor, const Shape& shape);

  Tensor concat(Tensors parts, int axis);
  // Element i along `axis` is the input's element indices[i].
  Tensor take(const Tensor& tensor, int axis, const Integers& indices);
  // As ONNX's Gather, for indices of any shape that the engine computes.
  Tensor gather(const Tensor& table, int axis, const Tensor& indices);
  Tensor slice(const Tensor& tensor, int axis, int64_t begin, int64_t length);
  // Adds elements of `fill` at both ends of `axis`, or removes some for a negative count.
  Tensor pad(const Tensor& tensor, int axis, int64_t before, int64_t after, const Tensor& fill);
  // Element i along `axis` is the sum of the input's, weighted by row i of `matrix`.
  Tensor mix(const Tensor& tensor, int axis, Value matrix);

 private:
  Value stored(const Shape& shape, const Numbers& numbers);
  Tensor take_evenly(const Tensor& tensor, int axis, int64_t begin, int64_t step, int64_t count);

  Network& network_;
  std::map<std::string, Value> constants_;
  // The splits made so far, by the value, its shape, the axis and the length of a part.
  std::map<Integers, Values> splits_;
};

}  // namespace traind::onnx
