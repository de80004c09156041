#pragma once

#include "engine/graph/graph.h"

namespace traind {

// Computes cheap values again where they are needed much later, instead of keeping them: a norm and its activation, for
// one, from the convolution's output that backward keeps anyway. Takes a graph with no composites, and leaves dead
// nodes.
Graph rederive(const Graph& graph);

}  // namespace traind
