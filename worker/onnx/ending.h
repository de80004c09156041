#pragma once

#include "worker/onnx/module.h"

namespace traind::onnx {

// How a graph turns its logits into probabilities, if it does.
struct Ending {
  enum Kind { kNone, kSoftmax, kLogSoftmax, kSigmoid } kind = kNone;
  const Operation* activation = nullptr;
  // Whether the output is that node's result, at most rearranged. Otherwise it has been averaged, resized or clipped.
  bool is_direct = false;
};

// Finds the final activation of the module's main output, which it must have. The result points into `module`.
Ending find_ending(const Module& module);

}  // namespace traind::onnx
