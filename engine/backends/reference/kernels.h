#pragma once

#include "engine/passes/program.h"

namespace traind::reference {

// A tensor's elements in dense order. Kernels get their inputs gathered this way, and outputs that start as zeros.
using Array = std::vector<double>;
using Arrays = std::vector<Array>;

// Where element `index` of `shape`, counted densely, lies under `strides`.
int64_t offset_of(int64_t index, const Shape& shape, const Dims& strides);

// The view's elements, from host memory in which the view begins at `start`.
Array load(const View& view, const std::byte* start);

// The launch's outputs, before they are rounded to their types.
Arrays compute(const Launch& launch, const Arrays& inputs);

// An array for each view, of its size.
Arrays zeros_like(const std::vector<View>& views);

// ScalarOp::kRandom.
double random_uniform(double key, double counter);

void fused(const Launch& launch, const Arrays& inputs, Arrays& outputs);
void matmul(const Launch& launch, const Arrays& inputs, Arrays& outputs);
void conv(const Launch& launch, const Arrays& inputs, Arrays& outputs);
void conv_input_gradient(const Launch& launch, const Arrays& inputs, Arrays& outputs);
void conv_weight_gradient(const Launch& launch, const Arrays& inputs, Arrays& outputs);
void max_pool(const Launch& launch, const Arrays& inputs, Arrays& outputs);
void max_pool_gradient(const Launch& launch, const Arrays& inputs, Arrays& outputs);
void average_pool(const Launch& launch, const Arrays& inputs, Arrays& outputs);
void average_pool_gradient(const Launch& launch, const Arrays& inputs, Arrays& outputs);
void attention(const Launch& launch, const Arrays& inputs, Arrays& outputs);
void attention_gradient(const Launch& launch, const Arrays& inputs, Arrays& outputs);  // Or that of its bias.
void gather(const Launch& launch, const Arrays& inputs, Arrays& outputs);
void gather_gradient(const Launch& launch, const Arrays& inputs, Arrays& outputs);

}  // namespace traind::reference
