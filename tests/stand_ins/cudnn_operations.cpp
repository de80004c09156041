#include "tests/stand_ins/cudnn_operations.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

namespace traind::stand_ins::cudnn {
namespace {

using Inputs = const std::vector<Values>&;
using Outputs = std::vector<Values>&;

// The settings of operations that have only one form here.
struct Sum {};
struct Product {};

DType dtype_of(cudnnDataType_t type) {
  if (type == CUDNN_DATA_FLOAT) return DType::kF32;
  require(type == CUDNN_DATA_BFLOAT16 || type == CUDNN_DATA_HALF, "type {} is not modelled", static_cast<int>(type));
  return type == CUDNN_DATA_HALF ? DType::kF16 : DType::kBF16;
}

void take_fp32(Descriptor& descriptor, cudnnBackendAttributeName_t name) {
  require(descriptor.take<cudnnDataType_t>(name, CUDNN_TYPE_DATA_TYPE) == CUDNN_DATA_FLOAT,
          "only fp32 math is modelled");
}

Operand operand_of(Descriptor& descriptor) {
  const Operand operand{{dtype_of(descriptor.take<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE)),
                         descriptor.take_all<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64),
                         descriptor.take_all<int64_t>(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64)},
                        descriptor.take<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64),
                        descriptor.take<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64),
                        descriptor.take_flag(CUDNN_ATTR_TENSOR_IS_VIRTUAL),
                        descriptor.take_flag(CUDNN_ATTR_TENSOR_IS_BY_VALUE)};
  require(operand.extents.size() == operand.strides.size(), "a tensor has a stride for each axis");
  require(std::ranges::min(operand.extents) > 0 && std::ranges::min(operand.strides) > 0,
          "a tensor's extents and strides are positive");
  require(operand.alignment > 0 && operand.alignment % (operand.dtype == DType::kF32 ? 4 : 2) == 0,
          "a tensor's alignment is a multiple of its element's size");
  require(!operand.is_by_value || operand.count() == 1, "only a scalar is passed by value");
  return operand;
}

// For each element of `whole`, the element of `part` that is broadcast to it.
Extents broadcast(const Extents& part, const Extents& whole) {
  require(part.size() == whole.size(), "its tensors differ in rank");
  Tensor view{DType::kF32, whole, Extents(whole.size())};
  int64_t stride = 1;
  for (size_t axis = part.size(); axis-- > 0; stride *= part[axis]) {
    require(part[axis] == whole[axis] || part[axis] == 1, "axis {} cannot be broadcast", axis);
    view.strides[axis] = part[axis] == 1 ? 0 : stride;
  }
  return view.offsets();
}

Operation pointwise(Descriptor& descriptor) {
  const auto mode = descriptor.take_child<cudnnPointwiseMode_t>(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
  require(mode == CUDNN_POINTWISE_MUL || mode == CUDNN_POINTWISE_SUB || mode == CUDNN_POINTWISE_EXP,
          "pointwise mode {} is not modelled", static_cast<int>(mode));
  const auto x = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_POINTWISE_XDESC);
  const auto b = mode == CUDNN_POINTWISE_EXP ? x : descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_POINTWISE_BDESC);
  const auto y = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_POINTWISE_YDESC);
  require(x.extents == y.extents, "x and y differ in shape");
  return {{x, b}, {y}, [=](Inputs in, Outputs out) {
            std::ranges::transform(in[0], broadcast(b.extents, y.extents), out[0].begin(),
                                   [&](float value, int64_t at) {
                                     if (mode == CUDNN_POINTWISE_EXP) return std::exp(value);
                                     return mode == CUDNN_POINTWISE_MUL ? value * in[1][at] : value - in[1][at];
                                   });
          }};
}

Operation reduction(Descriptor& descriptor) {
  descriptor.take_child<Sum>(CUDNN_ATTR_OPERATION_REDUCTION_DESC);
  const auto x = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_REDUCTION_XDESC);
  const auto y = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_REDUCTION_YDESC);
  return {{x}, {y}, [=](Inputs in, Outputs out) {
            auto value = in[0].begin();
            for (const int64_t at : broadcast(y.extents, x.extents)) out[0][at] += *value++;
          }};
}

Operation matmul(Descriptor& descriptor) {
  descriptor.take_child<Product>(CUDNN_ATTR_OPERATION_MATMUL_DESC);
  const auto a = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_MATMUL_ADESC);
  const auto b = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_MATMUL_BDESC);
  const auto c = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_MATMUL_CDESC);
  require(a.extents.size() == 4 && c.extents.size() == 4, "only products with two batch axes are modelled");
  const int64_t rows = a.extents[2];
  const int64_t inner = a.extents[3];
  const int64_t columns = c.extents[3];
  require(b.extents == Extents{a.extents[0], a.extents[1], inner, columns} &&
              c.extents == Extents{a.extents[0], a.extents[1], rows, columns},
          "the shapes of a product do not agree");
  return {{a, b}, {c}, [=](Inputs in, Outputs out) {
            for (int64_t at = 0; at < a.extents[0] * a.extents[1]; ++at) {
              multiply(&in[0][at * rows * inner], &in[1][at * inner * columns], &out[0][at * rows * columns], rows,
                       inner, columns);
            }
          }};
}

// The same memory under other extents and strides.
Operation reshape(Descriptor& descriptor) {
  const auto x = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_RESHAPE_XDESC);
  const auto y = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_RESHAPE_YDESC);
  require(x.count() == y.count(), "a reshape keeps the number of elements");
  return {{x}, {y}, [=](Inputs in, Outputs out) {
            const Tensor from{DType::kF32, x.extents, x.strides};
            const Tensor to{DType::kF32, y.extents, y.strides};
            Values memory(std::max(from.bytes(), to.bytes()) / sizeof(float), NAN);
            from.store(in[0], memory.data());
            out[0] = to.load(memory.data());
          }};
}

// Turns scaled scores into probabilities, and returns the log of the sum of their exponentials.
float softmax(std::span<float> scores, float scale) {
  for (float& score : scores) score *= scale;
  const float largest = std::ranges::max(scores);
  for (float& score : scores) score = std::exp(score - largest);
  const float total = std::reduce(scores.begin(), scores.end());
  for (float& score : scores) score /= total;
  return largest + std::log(total);
}

Operation attention(Descriptor& descriptor) {
  const auto q = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC);
  auto k = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC);
  const auto v = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC);
  const auto o = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC);
  const auto stats = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC);
  const auto scale = descriptor.take_child<Operand>(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC);
  require(q.extents.size() == 4 && k.extents.size() == 4, "its tensors are [batch, heads, tokens, head size]");
  const int64_t queries = q.extents[2];
  const int64_t keys = k.extents[2];
  const int64_t size = q.extents[3];
  require(k.extents == Extents{q.extents[0], q.extents[1], keys, size} && v.extents == k.extents &&
              o.extents == q.extents && stats.extents == Extents{q.extents[0], q.extents[1], queries, 1},
          "the shapes of attention do not agree");
  if (size % 8 != 0 ||
      std::ranges::any_of(std::array{q, k, v, o}, [](const Operand& x) { return x.strides[3] != 1; })) {
    throw Failure(Cause::kUnsupported, "a head is contiguous, and its size a multiple of 8");
  }
  static_cast<Tensor&>(k) = k.permuted({0, 1, 3, 2});
  return {{q, k, v, scale}, {o, stats}, [=](Inputs in, Outputs out) {
            for (int64_t row = 0; row < stats.count(); ++row) {
              const int64_t head = row / queries * keys * size;
              Values scores(keys);
              multiply(&in[0][row * size], &in[1][head], scores.data(), 1, size, keys);
              out[1][row] = softmax(scores, in[3][0]);
              multiply(scores.data(), &in[2][head], &out[0][row * size], 1, keys, size);
            }
          }};
}

}  // namespace

std::any meaning_of_graph_part(Descriptor& descriptor) {
  switch (descriptor.type) {
    case CUDNN_BACKEND_TENSOR_DESCRIPTOR: return operand_of(descriptor);
    case CUDNN_BACKEND_POINTWISE_DESCRIPTOR:
      take_fp32(descriptor, CUDNN_ATTR_POINTWISE_MATH_PREC);
      return descriptor.take<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE);
    case CUDNN_BACKEND_REDUCTION_DESCRIPTOR:
      take_fp32(descriptor, CUDNN_ATTR_REDUCTION_COMP_TYPE);
      require(descriptor.take<int>(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE) ==
                  CUDNN_REDUCE_TENSOR_ADD,
              "only sums are modelled");
      return Sum{};
    case CUDNN_BACKEND_MATMUL_DESCRIPTOR: take_fp32(descriptor, CUDNN_ATTR_MATMUL_COMP_TYPE); return Product{};
    case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR: return pointwise(descriptor);
    case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR: return reduction(descriptor);
    case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR: return matmul(descriptor);
    case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR: return reshape(descriptor);
    case CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR: return attention(descriptor);
    default: return meaning_of_convolution(descriptor);
  }
}

}  // namespace traind::stand_ins::cudnn
