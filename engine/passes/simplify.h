#pragma once

#include "engine/graph/graph.h"

namespace traind {

// Replaces each composite op by its definition, which must hold no composite itself. Runs after differentiation.
Graph expand_composites(const Graph& graph);

// Computes equal elementwise values once. Tensors are shared only within a run of elementwise ops, so that none is kept
// for longer; scalars are shared everywhere.
Graph merge_duplicates(const Graph& graph);

// Drops what no output or state write depends on. Inputs stay, since the caller fills them whether used or not.
Graph prune(const Graph& graph);

}  // namespace traind
