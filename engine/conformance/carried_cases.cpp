#include "engine/conformance/case.h"
#include "engine/ops/convolution.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/matmul.h"
#include "engine/ops/normalization.h"
#include "engine/ops/view.h"

namespace traind::conformance {
namespace {

// `kept` is the shape of the moments.
Value norm(Builder& b, Value x, const Shape& kept) {
  const Value scale = b.positive({x.shape().back()});
  return normalize(x, moments(x, kept), scale, b.input({x.shape().back()}), 1e-5);
}

Value batch_norm(Builder& b, Value x) { return norm(b, x, {x.shape().back()}); }

Value convolve(Builder& b, Value x, const Shape& weight, const ConvOptions& options = {}) {
  return conv(x, b.input(weight), options);
}

// A pass is a prologue only if the backward pass derives its result again, which takes some layers in between.
Value head(Builder& b, Value x) { return convolve(b, convolve(b, x, {8, 1, 1, x.shape().back()}), {8, 1, 1, 8}); }

Value bottleneck(Builder& b) {
  const Value x = convolve(b, b.input({4, 13, 11, 8}), {40, 3, 3, 8}, {.padding = 1});
  return head(b, batch_norm(b, convolve(b, relu(batch_norm(b, x)), {136, 1, 1, 40})));
}

Value stem(Builder& b) {
  const Value x = convolve(b, b.input({3, 21, 17, 3}), {24, 3, 3, 3}, {.stride = 2, .padding = 1});
  return convolve(b, silu(batch_norm(b, x)), {16, 3, 3, 24}, {.stride = 2, .padding = 1});
}

Value instance_norms(Builder& b) {
  const Value x = convolve(b, b.input({2, 5, 6, 7, 8}), {16, 3, 3, 3, 8}, {.padding = 1});
  return convolve(b, silu(norm(b, x, {2, 1, 1, 1, 16})), {8, 3, 3, 3, 16}, {.stride = 2, .padding = 1});
}

Value odd_channels(Builder& b) {
  const Value x = convolve(b, b.input({2, 9, 9, 8}), {12, 1, 1, 8});
  return batch_norm(b, convolve(b, silu(batch_norm(b, x)), {5, 3, 3, 12}));
}

// As in a DenseNet, the second concat's buffer holds the first, whose rows are then apart.
Value dense_block(Builder& b) {
  const Value first = convolve(b, b.input({4, 13, 12, 8}), {16, 1, 1, 8});
  const Value x = concat({first, convolve(b, first, {8, 1, 1, 16})}, 3);
  const Value all = concat({x, convolve(b, relu(batch_norm(b, x)), {32, 1, 1, 24})}, 3);
  return head(b, all);
}

Value perceptron(Builder& b) {
  const auto linear = [&](Value x, int64_t outputs) {
    const Value product = matmul(x, transpose(b.input({outputs, x.shape().back()})));
    return product + b.input({outputs});
  };
  const Value x = b.input({150, 24});
  return x + linear(gelu(linear(x, 72)), 24);
}

// Steps join only where together they hold no more memory than some other launch does, so this adds a large one.
Case with_room(std::string name, Value (*build)(Builder&)) {
  return {std::move(name), [build](Builder& b) {
            const Value result = build(b);
            return result + mean(b.input({256, 512}), {});
          }};
}

}  // namespace

std::vector<Case> carried_cases() {
  return {
      with_room("carried, bottleneck", bottleneck),         with_room("carried, stem", stem),
      with_room("carried, instance norms", instance_norms), with_room("carried, odd channels", odd_channels),
      with_room("carried, dense block", dense_block),       with_room("carried, perceptron", perceptron),
  };
}

}  // namespace traind::conformance
