#pragma once

#include "engine/passes/fuse.h"
#include "engine/passes/precision.h"
#include "engine/passes/program.h"

namespace traind {

// Gives each value that leaves its group a view of a buffer, and turns the groups into launches. Views cost no launch,
// and an elementwise op or a concat writes straight into its slice of a concat; a copy is added only where a layout
// forces one. `storage` is each value's type in memory, from choose_storage().
Program lower(const Graph& graph, const std::vector<Group>& groups, const Storage& storage);

}  // namespace traind
