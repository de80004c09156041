#pragma once

#include "engine/graph/graph.h"

namespace traind {

// Rematerialises cheap values where they are needed much later, instead of keeping them. For example, a norm and its
// activation are recomputed from the convolution's output, which backward keeps anyway. Takes a graph with no
// composites, and leaves dead nodes.
Graph rederive(const Graph& graph);

}  // namespace traind
