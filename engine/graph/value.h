#pragma once

#include "engine/tensor/type.h"

namespace traind {

class Graph;

using ValueId = int;
using NodeId = int;

// A handle to a tensor in a graph, which must outlive it and not move. A default one is unset.
class Value {
 public:
  Value() = default;
  Value(Graph& graph, ValueId id) : graph_(&graph), id_(id) {}

  explicit operator bool() const { return graph_ != nullptr; }
  Graph& graph() const { return *graph_; }
  ValueId id() const { return id_; }

  const TensorType& type() const;
  const Shape& shape() const { return type().shape; }
  DType dtype() const { return type().dtype; }

 private:
  Graph* graph_ = nullptr;
  ValueId id_ = -1;
};

}  // namespace traind
