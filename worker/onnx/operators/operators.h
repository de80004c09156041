#pragma once

#include "worker/onnx/importer.h"

namespace traind::onnx {

// The whole definition of an ONNX operator. Each operator is one record in its family's file.
struct Operator {
  std::string_view type;
  // Emits the outputs. Trailing optional outputs may be left out.
  Tensors (*lower)(const Call& call);
  // The inputs that must be constant, and those of which only the shape or the type is read.
  std::vector<size_t> settings;
  std::vector<size_t> unread;
};

const std::map<std::string_view, Operator>& operators();
// Returns null if the operator is not supported.
const Operator* find_operator(std::string_view type);

// If the call ends a pattern that the engine has one op for, such as attention, GELU or a norm, returns that op's
// result.
std::optional<Tensor> recognise_idiom(const Call& call);

std::vector<Operator> activation_operators();
std::vector<Operator> arithmetic_operators();
std::vector<Operator> indexing_operators();
std::vector<Operator> norm_operators();
std::vector<Operator> product_operators();
std::vector<Operator> reduction_operators();
std::vector<Operator> resize_operators();
std::vector<Operator> shape_operators();
std::vector<Operator> window_operators();

// What several families share.

// By axis: whether it is among `axes`.
std::vector<bool> axes_among(const Tensor& x, const Integers& axes);
// Along `axis`, repeats each element `each` times, and then tiles the result `wholes` times.
Tensor repeated(Emitter& emit, const Tensor& x, int axis, int64_t wholes, int64_t each);
// Whether the file says that a batch norm is in training mode.
bool is_marked_training(const Operation& norm);
// Normalises by the mean and variance over `axes`. The weights broadcast to `x`.
Tensor normalized(Emitter& emit, const Tensor& x, const Integers& axes, const Tensor& scale, const Tensor& shift,
                  double epsilon);
// Normalises each group of channels of each sample of `x`, which is N,C,... The weights are per group or per channel.
Tensor group_normalized(Emitter& emit, const Tensor& x, int64_t groups, const Tensor& scale, const Tensor& shift,
                        double epsilon);

}  // namespace traind::onnx
