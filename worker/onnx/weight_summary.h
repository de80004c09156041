#pragma once

#include "engine/models/model.h"
#include "worker/onnx/module.h"

namespace traind::onnx {

// Sets the summary's `rms` and `looks_trained`.
void measure(std::span<const float> values, WeightSummary& summary);

// Summarises each parameter of two or more axes that is large enough to judge. Reads the parameters one at a time.
std::vector<WeightSummary> summarise_weights(const Module& module);

}  // namespace traind::onnx
