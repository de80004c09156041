#include "engine/backends/cuda/cudnn_graph.h"
#include "engine/backends/cuda/operands.h"
#include "engine/ops/convolution.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu::cuda {
namespace {

// The three passes differ only in these names. The operands are in the launch's order.
struct Pass {
  cudnnBackendDescriptorType_t type;
  cudnnBackendAttributeName_t first, second, result, geometry, alpha, beta;
};

constexpr Pass kForward{CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA};
constexpr Pass kInputGradient{CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                              CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA};
constexpr Pass kWeightGradient{CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA};

Descriptor geometry_of(const Window& window) {
  return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{window.rank})
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, window.along(&WindowAxis::padding))
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, window.along(&WindowAxis::padding))
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, window.along(&WindowAxis::stride))
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, window.along(&WindowAxis::dilation))
      .finalize();
}

// cuDNN's engine for a depthwise weight gradient in 16 bits, up to 7x7, keeps 8 partial sums of the weight in fp32 for
// each sample, with the channels in groups of 32.
int64_t depthwise_sums_bytes(const Launch& launch) {
  const auto& conv = launch.get<Convolution>();
  const bool has_engine = launch.op == &kConvWeightGradient && conv.groups == conv.in_channels &&
                          launch.outputs[0].dtype != DType::kF32 && conv.window.taps() <= 49;
  return has_engine ? 8 * conv.batch * round_up(conv.out_channels, 32) * conv.window.taps() * size_of(DType::kF32) : 0;
}

}  // namespace

CudnnGraph convolution_graph(const Launch& launch) {
  Convolution conv = launch.get<Convolution>();
  conv.window.rank = std::max(conv.window.rank, 2);  // cuDNN has no 1D: a signal is an image of one row.

  // Channels are always the second axis, and the strides say where they lie. Groups follow from the shapes.
  const Dims order = conv.window.rank == 2 ? Dims{0, 3, 1, 2} : Dims{0, 4, 1, 2, 3};
  CudnnGraph graph;
  const auto bind = [&](const Argument& argument, const View& view, const Shape& shape) {
    return graph.bind(argument, view.dtype, permuted(Layout::dense(shape), order), alignment_of(view, 16));
  };
  const auto add = [&](const Pass& pass, const Shape& first, const Shape& second, const Shape& result) {
    graph.operations.push_back(Descriptor(pass.type)
                                   .set(pass.first, bind({Argument::kInput, 0}, launch.inputs[0], first))
                                   .set(pass.second, bind({Argument::kInput, 1}, launch.inputs[1], second))
                                   .set(pass.result, bind({Argument::kOutput, 0}, launch.outputs[0], result))
                                   .set(pass.geometry, geometry_of(conv.window))
                                   .set(pass.alpha, CUDNN_TYPE_FLOAT, 1.0F)
                                   .set(pass.beta, CUDNN_TYPE_FLOAT, 0.0F)
                                   .finalize());
  };
  const Shape x = conv.input_shape();
  const Shape weight = conv.weight_shape();
  const Shape y = conv.output_shape();
  if (launch.op == &kConv) add(kForward, x, weight, y);
  if (launch.op == &kConvInputGradient) add(kInputGradient, y, weight, x);
  if (launch.op == &kConvWeightGradient) add(kWeightGradient, x, y, weight);
  return graph;
}

int64_t convolution_workspace_bytes(const Launch& launch) {
  const auto& conv = launch.get<Convolution>();
  if (conv.groups != 1) return std::max(kBaseWorkspaceBytes, depthwise_sums_bytes(launch));
  int64_t copied = 0;
  const DType dtype = launch.outputs[0].dtype;
  for (Shape shape : {conv.input_shape(), conv.weight_shape(), conv.output_shape()}) {
    if (dtype == DType::kF32) {
      // The fast fp32 engines work on channels-first copies. cuBLASLt takes a pointwise convolution with none.
      if (!conv.window.is_pointwise()) copied += shape.count();
    } else if (shape.back() % 8 != 0) {
      // Tensor cores read 8 channels at a time, so cuDNN pads a copy of, say, a batch of RGB images.
      shape.back() = round_up(shape.back(), 8);
      copied += shape.count();
    }
  }
  return kBaseWorkspaceBytes + copied * size_of(dtype);
}

}  // namespace traind::gpu::cuda
