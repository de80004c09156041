#pragma once

// One seeded case checks an op on every back end, its gradient, and the bytes around its buffers.

#include <functional>

#include "engine/graph/graph.h"
#include "engine/tensor/random.h"

namespace traind::conformance {

// Makes a case's inputs and their seeded contents.
class Builder {
 public:
  struct Input {
    Value value;
    std::vector<double> contents;
  };

  Builder(Graph& graph, DType dtype) : graph_(graph), dtype_(dtype) {}

  Graph& graph() const { return graph_; }
  DType dtype() const { return dtype_; }  // The type of the floating-point inputs.
  const std::vector<Input>& inputs() const { return inputs_; }

  // Uniform in [least, most).
  Value input(const Shape& shape, double least = -1, double most = 1);
  Value positive(const Shape& shape) { return input(shape, 0.5, 2); }
  Value integers(const Shape& shape, int64_t bound, DType dtype = DType::kI32);

 private:
  Value add(const TensorType& type, const std::function<double()>& draw);

  Graph& graph_;
  DType dtype_;
  Random random_{2024};
  std::vector<Input> inputs_;
};

struct Case {
  std::string name;
  std::function<Value(Builder&)> build;
};

// Elementwise ops, reductions, views, norms and losses.
std::vector<Case> fused_cases();

// Matmul, convolution, pooling and attention.
std::vector<Case> layer_cases();

// Integers, gathers, and attention with masks.
std::vector<Case> token_cases();

std::vector<Case> all_cases();

// Products with passes around them, which a GPU's kernel carries. They are not among all_cases(), as they add no op.
std::vector<Case> carried_cases();

// A random mix of broadcasts, views, reductions, concats and matmuls, with shared values.
Case random_graph(uint64_t seed);

}  // namespace traind::conformance
