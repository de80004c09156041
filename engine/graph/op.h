#pragma once

#include <any>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/graph/value.h"
#include "engine/tensor/layout.h"

namespace traind {

enum class OpKind {
  kSource,       // Names memory that is filled from outside: an input or a state tensor.
  kSink,         // Writes memory that is seen from outside. Keeps its place in the order and is never repeated.
  kElementwise,  // Can be fused.
  kReduction,    // Can be fused, at the end of a chain.
  kView,         // Reads its input through another layout, with no kernel.
  kConcat,       // Its inputs are written into slices of its output.
  kKernel,       // Each back end has a kernel for it.
  kComposite,    // Has a gradient of its own, and is then expanded into other ops.
  kCollective,   // Involves all ranks, and works in place. Keeps its order among collectives, and is never repeated.
};

using Types = std::vector<TensorType>;
using Values = std::vector<Value>;

// One use of an op, as its rules see it.
struct Application {
  Values inputs;
  Values outputs;
  std::any attributes;

  template <typename Attributes>
  const Attributes& get() const {
    return std::any_cast<const Attributes&>(attributes);
  }
};

// The whole definition of an op. Each op is one record in its family's file under engine/ops.
struct OpDef {
  std::string_view name;
  OpKind kind;

  // Returns the outputs' types. Refuses inputs that do not fit.
  Types (*infer)(const Types& inputs, const std::any& attributes);

  // Emits the inputs' gradients from the outputs' gradients, of which at least one is set. An unset or missing result
  // is zero. The caller sums results over broadcast axes, and unused results are pruned. Null gives all zeros.
  Values (*gradient)(const Application& op, const Values& output_gradients) = nullptr;

  // For kComposite: emits the outputs from other ops.
  Values (*expand)(const Application& op) = nullptr;

  // For kView: the output's layout, or nothing if the input must be copied to a dense one first.
  std::optional<Layout> (*view)(const Layout& input, const std::any& attributes) = nullptr;

  // For kKernel: whether its kernels read any strides. Otherwise they are given dense inputs.
  bool reads_strided = false;

  // For kKernel: whether its kernels write any strides, given that the last axis is contiguous. Such an output can be a
  // slice of a concat. Otherwise they are given dense outputs.
  bool writes_strided = false;

  // For kKernel: the index of an output that it writes in fp32 under mixed precision too, and a bit for each input that
  // it reads so.
  std::optional<int> fp32_output = std::nullopt;
  uint32_t fp32_inputs = 0;

  // Multiplications and additions, for ops whose time is spent on arithmetic.
  double (*flops)(const Types& inputs, const std::any& attributes) = nullptr;

  // The attributes, for the printer.
  std::string (*describe)(const std::any& attributes) = nullptr;

  bool reads_fp32(size_t input) const { return (fp32_inputs >> input & 1) != 0; }
};

}  // namespace traind
