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
  // The inputs that are made constant unless they depend on the samples, such as indices.
  std::vector<size_t> folded;

  bool reads(size_t input) const { return std::ranges::count(unread, input) == 0; }
};

const std::map<std::string_view, Operator>& operators();
// Returns null if the operator is not supported.
const Operator* find_operator(std::string_view type);

// If the call ends a pattern that the engine has one op for, such as attention, GELU or a norm, returns that op's
// result.
std::optional<Tensor> recognise_idiom(const Call& call);

// The same, for the MatMul that ends attention.
std::optional<Tensor> recognise_attention(const Call& last);

std::vector<Operator> activation_operators();
std::vector<Operator> arithmetic_operators();
std::vector<Operator> attention_operators();
std::vector<Operator> chance_operators();
std::vector<Operator> gather_operators();
std::vector<Operator> indexing_operators();
std::vector<Operator> loss_operators();
std::vector<Operator> norm_operators();
std::vector<Operator> product_operators();
std::vector<Operator> ranking_operators();
std::vector<Operator> reduction_operators();
std::vector<Operator> resize_operators();
std::vector<Operator> shape_operators();
std::vector<Operator> window_operators();

// What several families share.

// An input of a call, times a factor.
struct Scaled {
  Call call;
  size_t input;
  double factor = 1;

  const Tensor& tensor() const { return call.input(input); }
  std::optional<Call> source(std::string_view type) const { return call.source(input, type); }
};
// Looks through products and quotients with numbers.
Scaled unscaled(const Call& call, size_t input);

inline Tensor whole_number(int64_t number) { return Tensor::list({number}).reshaped({}); }
// 0, 1, 2 and so on, along `axis` of `rank` axes.
Tensor positions(int64_t count, int axis, int rank);
// Refuses constant indices that lie outside the rows of a table. Computed ones fail the job at the sample that has
// them.
void check_indices(Emitter& emit, const Tensor& indices, int64_t rows, bool may_be_negative, const std::string& table);
// ONNX's Gather from one of the call's inputs. Constant indices are checked now, and computed ones in each step.
Tensor gathered(const Call& call, size_t input, int axis, const Tensor& indices);
// ONNX's GatherElements, unchecked. An extent of 1 in `indices` broadcasts.
Tensor gathered_elements(Emitter& emit, const Tensor& x, int axis, const Tensor& indices);
// As NumPy's matmul, for operands of two or more axes.
Tensor product(Emitter& emit, const Tensor& a, const Tensor& b);
Tensors einstein_sum(const Call& call);
Tensor log_probabilities(Emitter& emit, const Tensor& x, int axis);
Tensor probabilities(Emitter& emit, const Tensor& x, int axis);
Value hyperbolic_tangent(Value x);
Value softplus(Value x);
// The share that a Dropout drops in this pass, which is 0 if it is off.
double dropout_rate(const Call& dropout);
// Applies the call, which is a Dropout, to `x` in place of its own input.
Tensor dropped_out(const Call& dropout, const Tensor& x);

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
