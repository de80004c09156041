#pragma once

#include "engine/graph/graph.h"

namespace traind {

// Bounds the registers and arguments that a fused kernel can need.
constexpr int kMaxFusedNodes = 48;

// Nodes that run together, in the graph's order: one fused kernel, or a single node of any other kind.
using Group = std::vector<NodeId>;

// Whether the node runs inside a fused kernel: elementwise ops, reductions and sinks do.
bool is_fusible(const Node& node);

// Whether the value is a constant, which fused kernels hold as an immediate.
bool is_constant(const Graph& graph, ValueId value);

// The positions that a fusible node visits, without leading extents of 1.
Shape domain_of(const Graph& graph, const Node& node);

// Splits a graph with no composites into groups of at most `max_nodes`, in an order that they can run in. Constants are
// in no group. Work never moves past a convolution or the like, so no tensor outlives one because of fusion.
std::vector<Group> fuse(const Graph& graph, int max_nodes = kMaxFusedNodes);

}  // namespace traind
