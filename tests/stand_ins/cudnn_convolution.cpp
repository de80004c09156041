#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "tests/stand_ins/cudnn_operations.h"

namespace traind::stand_ins::cudnn {
namespace {

struct Geometry {
  Extents before;
  Extents after;
  Extents strides;
  Extents dilations;
  bool flips_filter;
};

Geometry geometry_of(Descriptor& descriptor) {
  require(descriptor.take<cudnnDataType_t>(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE) == CUDNN_DATA_FLOAT,
          "only sums in fp32 are modelled");
  const auto rank = descriptor.take<int64_t>(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64);
  require(rank == 2 || rank == 3, "a convolution has 2 or 3 spatial axes, not {}", rank);
  const auto by_axis = [&](cudnnBackendAttributeName_t name, int64_t least) {
    Extents values = descriptor.take_all<int64_t>(name, CUDNN_TYPE_INT64);
    require(std::ssize(values) == rank && std::ranges::min(values) >= least,
            "attribute {} takes a value of {} or more for each spatial axis", static_cast<int>(name), least);
    return values;
  };
  return {by_axis(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, 0), by_axis(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, 0),
          by_axis(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, 1), by_axis(CUDNN_ATTR_CONVOLUTION_DILATIONS, 1),
          descriptor.take<cudnnConvolutionMode_t>(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE) ==
              CUDNN_CONVOLUTION};
}

enum Role { kX, kW, kY };

// A pixel of x, a tap of w and the pixel of y that their product goes to.
using Meeting = std::array<int64_t, 3>;

// All three passes visit the same triples of elements, and add the product of two to the third.
class Convolution {
 public:
  Convolution(const std::array<Operand, 3>& operands, Geometry geometry)
      : shapes_{operands[kX].extents, operands[kW].extents, operands[kY].extents}, geometry_(std::move(geometry)) {
    const auto& [x, w, y] = shapes_;
    const size_t rank = geometry_.strides.size() + 2;
    require(x.size() == rank && w.size() == rank && y.size() == rank, "its tensors must have {} axes", rank);
    require(operands[kX].dtype == operands[kW].dtype && operands[kX].dtype == operands[kY].dtype, "its types differ");
    require(x[0] == y[0] && w[0] == y[1] && x[1] % w[1] == 0 && w[0] % (x[1] / w[1]) == 0,
            "its batches or channels do not agree");
    for (size_t axis = 2; axis < rank; ++axis) {
      const int64_t padded = x[axis] + geometry_.before[axis - 2] + geometry_.after[axis - 2];
      const int64_t expected =
          (padded - (w[axis] - 1) * geometry_.dilations[axis - 2] - 1) / geometry_.strides[axis - 2] + 1;
      require(y[axis] == expected, "axis {} of y must be {}, not {}", axis, expected, y[axis]);
    }
  }

  // `values` are by role, with their channels last.
  void accumulate(std::array<Values, 3>& values, Role result) const {
    const auto& [x, w, y] = shapes_;
    const int64_t taps = std::ssize(values[kW]) / w[0] / w[1];
    const int64_t outputs_per_group = w[0] / (x[1] / w[1]);
    for (const Meeting& meeting : meetings()) {
      for (int64_t output = 0; output < w[0]; ++output) {
        float* const pixel = &values[kX][meeting[kX] * x[1] + output / outputs_per_group * w[1]];
        float* const filter = &values[kW][(output * taps + meeting[kW]) * w[1]];
        float* const sum = &values[kY][meeting[kY] * y[1] + output];
        if (result == kY) *sum += std::transform_reduce(pixel, pixel + w[1], filter, 0.0F);
        if (result == kX) multiply(sum, filter, pixel, 1, 1, w[1]);
        if (result == kW) multiply(sum, pixel, filter, 1, 1, w[1]);
      }
    }
  }

 private:
  std::vector<Meeting> meetings() const {
    const auto& [x, w, y] = shapes_;
    std::vector<Meeting> all(x[0]);
    for (int64_t sample = 0; sample < x[0]; ++sample) all[sample] = {sample, 0, sample};
    for (size_t axis = 2; axis < x.size(); ++axis) {
      std::vector<Meeting> finer;
      for (const Meeting& outer : all) {
        for (int64_t pair = 0; pair < y[axis] * w[axis]; ++pair) {
          const auto [out, tap] = std::div(pair, w[axis]);
          const int64_t reach = (geometry_.flips_filter ? w[axis] - 1 - tap : tap) * geometry_.dilations[axis - 2];
          const int64_t in = out * geometry_.strides[axis - 2] + reach - geometry_.before[axis - 2];
          if (in < 0 || in >= x[axis]) continue;
          finer.push_back({outer[kX] * x[axis] + in, outer[kW] * w[axis] + tap, outer[kY] * y[axis] + out});
        }
      }
      all = std::move(finer);
    }
    return all;
  }

  std::array<Extents, 3> shapes_;
  Geometry geometry_;
};

// Moves the channels, which cuDNN has as the second axis, to the end.
Operand with_channels_last(Operand operand) {
  std::vector<int> axes(operand.extents.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
  static_cast<Tensor&>(operand) = operand.permuted(axes);
  return operand;
}

struct Names {
  std::array<cudnnBackendAttributeName_t, 3> operands;  // By role.
  cudnnBackendAttributeName_t geometry, alpha, beta;
};

Operation operation_of(Descriptor& descriptor, const Names& names, Role result) {
  std::array<Operand, 3> operands;
  for (const Role role : {kX, kW, kY}) operands[role] = descriptor.take_child<Operand>(names.operands[role]);
  const Convolution convolution(operands, descriptor.take_child<Geometry>(names.geometry));
  const auto alpha = descriptor.take<float>(names.alpha, CUDNN_TYPE_FLOAT);
  const auto beta = descriptor.take<float>(names.beta, CUDNN_TYPE_FLOAT);

  // The result's earlier values are an input too, unless beta is 0.
  std::vector<Role> read;
  Operation operation{.outputs = {with_channels_last(operands[result])}, .is_convolution = true};
  for (const Role role : {kX, kW, kY}) {
    if (role == result && beta == 0) continue;
    read.push_back(role);
    operation.inputs.push_back(with_channels_last(operands[role]));
  }
  operation.compute = [=](const std::vector<Values>& inputs, std::vector<Values>& outputs) {
    std::array<Values, 3> values;
    for (size_t input = 0; input < read.size(); ++input) values[read[input]] = inputs[input];
    const Values earlier = std::exchange(values[result], outputs[0]);
    convolution.accumulate(values, result);
    for (size_t at = 0; at < outputs[0].size(); ++at) {
      outputs[0][at] = alpha * values[result][at] + (earlier.empty() ? 0 : beta * earlier[at]);
    }
  };
  return operation;
}

#define NAMES(pass, x, w, y)                                                                                  \
  Names {                                                                                                     \
    {CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##x, CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##w,            \
     CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##y},                                                          \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_ALPHA, \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_BETA                                                        \
  }

}  // namespace

std::any meaning_of_convolution(Descriptor& descriptor) {
  switch (descriptor.type) {
    case CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR: return geometry_of(descriptor);
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR:
      return operation_of(descriptor, NAMES(FORWARD, X, W, Y), kY);
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:
      return operation_of(descriptor, NAMES(BWD_DATA, DX, W, DY), kX);
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR:
      return operation_of(descriptor, NAMES(BWD_FILTER, X, DW, DY), kW);
    default: return {};
  }
}

}  // namespace traind::stand_ins::cudnn
