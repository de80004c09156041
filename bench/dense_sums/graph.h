#pragma once

#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"
#include "engine/passes/autodiff.h"
#include "engine/runtime/state.h"

namespace traind {

// x2 = x1, each of x3 to x12 is the sum of all before it, and the loss is the sum of squares of x12. Reads the state
// "x", and writes the state "gradient", which is 2^21 x.
inline Graph dense_sums(const Shape& shape, StateTable& table) {
  Graph graph;
  Values x(2, table.declare(graph, {"x", shape, StateRole::kParameter, {Initializer::kUniform, 1}}));
  while (x.size() < 12) {
    Value total = x[0];
    for (size_t earlier = 1; earlier < x.size(); ++earlier) total = total + x[earlier];
    x.push_back(total);
  }
  const Value loss = sum(x.back() * x.back(), {});
  const Value gradient = differentiate(loss, {x[0]})[0];
  assign(table.declare(graph, {"gradient", shape, StateRole::kOptimizer}), gradient);
  output("loss", loss);
  return graph;
}

}  // namespace traind
