#pragma once

// Low-rank adaptation. A frozen weight W acts as W + scale * B A, where B has W's rows and A its columns. The factors
// are applied one after the other, so no graph holds their product or W's gradient.

#include <span>

#include "engine/nn/scope.h"
#include "engine/ops/convolution.h"

namespace traind {

// The state's names for B and A.
inline std::string left_factor_name(const std::string& weight) { return weight + ".lora_B"; }
inline std::string right_factor_name(const std::string& weight) { return weight + ".lora_A"; }

// These are matmul() and conv(), plus the factors' term if the second operand is a view of an adapted weight. Training
// adapts the targets of the network's Lora. Evaluation adapts the weights whose factors are in the network's state.
Value adapted_matmul(Network& network, Value rows, Value matrix);
Value adapted_conv(Network& network, Value x, Value filter, const ConvOptions& options);

// Refuses a finished pass that also reads an adapted weight without its factors, since merging would change that use.
void check_adapters(const Network& network);

// Adds scale * left right to the weight. All three are in their stored order.
void merge_factors(std::span<float> weight, std::span<const float> left, std::span<const float> right,
                   const Lora& lora);

}  // namespace traind
