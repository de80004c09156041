#include "engine/conformance/case.h"
#include "engine/ops/attention.h"
#include "engine/ops/convolution.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/matmul.h"
#include "engine/ops/normalization.h"
#include "engine/ops/pooling.h"
#include "engine/ops/view.h"

namespace traind::conformance {
namespace {

Case product(std::string name, const Shape& left, const Shape& right, const std::function<Value(Value, Value)>& op) {
  return {std::move(name), [=](Builder& b) {
            const Value x = b.input(left);
            return op(x, b.input(right));
          }};
}

Case convolution(std::string name, const Shape& input, const Shape& weight, const ConvOptions& options = {}) {
  return product(std::move(name), input, weight, [=](Value x, Value w) { return conv(x, w, options); });
}

// Whole numbers far apart in each window, so that neither rounding to 16 bits nor a small step changes the winner.
Case pool(std::string name, Value (*op)(Value, const PoolOptions&), const Shape& input, const PoolOptions& options) {
  return {std::move(name), [=](Builder& b) {
            const Value whole = cast(b.integers(input, 32), b.dtype()) - 16;
            return op(whole * b.positive({input.back()}), options);
          }};
}

Case cross_attention(std::string name, const Shape& queries, const Shape& keys) {
  return {std::move(name), [=](Builder& b) {
            const Value q = b.input(queries, -2, 2);
            const Value k = b.input(keys, -2, 2);
            return attention(q, k, b.input(keys));
          }};
}

// Queries, keys and values are slices of one projection, as in a ViT.
Value packed_attention(Builder& b) {
  const Values qkv = split(b.input({2, 17, 9, 16}, -2, 2), 2, 3);
  return attention(qkv[0], qkv[1], qkv[2]);
}

// As ONNX has a ViT: q, k and v lie along an axis of their own.
Value stacked_attention(Builder& b) {
  Values qkv = split(b.input({2, 17, 3, 3, 16}, -2, 2), 2, 3);
  for (Value& part : qkv) part = reshape(part, {2, 17, 3, 16});
  return attention(qkv[0], qkv[1], qkv[2]);
}

// The tokens are innermost, and the head size is odd.
Value transposed_attention(Builder& b) {
  const Value x = permute(b.input({2, 3, 5, 7}, -2, 2), {0, 3, 1, 2});
  return attention(slice(x, 1, 0, 1), x, x);
}

Value weight_gradient(Value x, Value dy) {
  return apply(kConvWeightGradient, {x, dy}, Convolution{Window::over(x.shape(), 3, 1, 0, 1), 4, 3, 5, 1});
}

// Under mixed precision, this makes fused kernels load and store 16-bit tensors.
Value conv_norm_conv(Builder& b) {
  const Value images = b.input({4, 6, 6, 8});
  const Value x = conv(images, b.input({16, 3, 3, 8}), {.padding = 1});
  const Value scale = b.positive({16});
  const Value y = sin(normalize(x, moments(x, {16}), scale, b.input({16}), 1e-5));
  return conv(y + x * 0.1, b.input({8, 1, 1, 16}));
}

}  // namespace

std::vector<Case> layer_cases() {
  return {
      pool("global max pool", [](Value x, const PoolOptions&) { return global_max_pool(x); }, {2, 18, 17, 8}, {1}),
      product("matmul, ragged", {13, 70}, {70, 75}, matmul),
      product("matmul, deep", {7, 1100}, {1100, 20}, matmul),
      product("matmul, one row", {1, 16}, {16, 1}, matmul),
      product("matmul, linear layer", {16, 64}, {136, 64}, [](Value x, Value w) { return matmul(x, transpose(w)); }),
      product("matmul, of slices", {30, 20}, {30, 40},
              [](Value x, Value y) { return matmul(transpose(slice(x, 1, 3, 9)), slice(y, 1, 1, 33)); }),
      product("matmul, large", {252, 56}, {56, 120}, matmul),
      product("matmul, narrow", {248, 32}, {32, 16}, matmul),
      product("matmul, no unit stride", {9, 300, 2}, {300, 6},
              [](Value x, Value y) { return matmul(reshape(slice(x, 2, 1, 1), {9, 300}), y); }),

      convolution("conv 3x3", {5, 6, 6, 16}, {24, 3, 3, 16}, {.padding = 1}),
      convolution("conv 3x3, one sample", {1, 9, 8, 16}, {16, 3, 3, 16}, {.padding = 1}),
      convolution("conv, strided, odd extent", {7, 9, 7, 5}, {7, 3, 3, 5}, {.stride = 2}),
      convolution("conv, stem", {4, 12, 12, 3}, {64, 7, 7, 3}, {.stride = 2, .padding = 3}),
      convolution("conv 1x1", {2, 13, 13, 24}, {72, 1, 1, 24}),
      convolution("conv 1x1, strided", {4, 5, 6, 16}, {32, 1, 1, 16}, {.stride = 2}),
      convolution("conv, mostly padding", {4, 1, 2, 136}, {264, 3, 3, 136}, {.padding = 1}),
      convolution("conv, dilated", {4, 9, 8, 4}, {6, 3, 2, 4}, {.stride = {1, 2}, .padding = {2, 1}, .dilation = 2}),
      convolution("conv, grouped", {2, 6, 6, 16}, {24, 3, 3, 4}, {.padding = 1, .groups = 4}),
      convolution("conv, depthwise", {2, 9, 9, 24}, {24, 5, 5, 1}, {.stride = 2, .padding = 2, .groups = 24}),
      convolution("conv, depthwise, wide", {3, 13, 10, 136}, {136, 3, 3, 1}, {.padding = 1, .groups = 136}),
      convolution("conv, depthwise, dilated", {2, 9, 16, 7}, {7, 2, 4, 1},
                  {.stride = {2, 3}, .padding = {3, 1}, .dilation = 2, .groups = 7}),
      convolution("conv, depthwise, doubling", {2, 5, 5, 4}, {8, 3, 3, 1}, {.stride = 2, .groups = 4}),
      convolution("conv, uneven phases", {2, 11, 14, 8}, {16, 4, 3, 8},
                  {.stride = {3, 4}, .padding = {1, 2}, .dilation = {2, 2}}),
      convolution("conv 1D", {4, 21, 6}, {10, 5, 6}, {.padding = 2}),
      convolution("conv 3D", {2, 4, 5, 6, 8}, {8, 3, 3, 3, 8}, {.padding = 1}),
      convolution("conv 3D, strided", {4, 5, 4, 6, 3}, {9, 3, 3, 3, 3}, {.stride = 2, .padding = 1}),
      convolution("conv 3D, depthwise", {1, 4, 5, 6, 8}, {8, 3, 3, 3, 1}, {.padding = 1, .groups = 8}),
      product("conv 3D, transposed", {2, 3, 2, 4, 8}, {8, 2, 2, 2, 5}, upsampling_conv),
      product("conv, weight gradient", {4, 5, 6, 3}, {4, 3, 4, 5}, weight_gradient),
      {"conv, norm, conv", conv_norm_conv},

      pool("max pool", max_pool, {2, 9, 8, 72}, {.kernel = 3, .stride = 2, .padding = 1}),
      pool("max pool 3D", max_pool, {1, 4, 5, 6, 3}, {.kernel = 2}),
      pool("average pool", average_pool, {2, 8, 7, 16}, {.kernel = 2}),
      pool("average pool 3D, padded", average_pool, {1, 4, 5, 6, 5}, {.kernel = 3, .stride = 2, .padding = 1}),

      {"attention, packed", packed_attention},
      {"attention, stacked", stacked_attention},
      cross_attention("attention, several blocks", {1, 101, 2, 72}, {1, 70, 2, 72}),
      cross_attention("attention, a ViT's head", {1, 197, 1, 64}, {1, 197, 1, 64}),
      cross_attention("attention, wide heads", {1, 5, 1, 128}, {1, 50, 1, 128}),
      {"attention, transposed", transposed_attention},
  };
}

}  // namespace traind::conformance
