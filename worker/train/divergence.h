#pragma once

#include <vector>

#include "engine/collectives/process_group.h"
#include "engine/runtime/state.h"

namespace traind {

// The ranks whose state is not rank 0's, to the bit. Every rank must call it.
std::vector<int> diverged_ranks(const ProcessGroup& group, const State& state);

}  // namespace traind
