#pragma once

#include "engine/passes/program.h"

namespace traind {

// A buffer's live range: the launches [begin, end) during which it holds data. Empty if it takes no room in the arena.
struct Lifetime {
  int begin = 0;
  int end = 0;

  bool empty() const { return begin >= end; }
  bool overlaps(const Lifetime& other) const { return std::max(begin, other.begin) < std::min(end, other.end); }
};

// Returns the live range of each buffer, indexed by BufferId.
std::vector<Lifetime> find_lifetimes(const Program& program);

// Whether the view is all of a temporary buffer, densely.
bool is_whole_temporary(const Program& program, const View& view);

// Whether a fused or compound launch may write `output` over `input`, provided that no later launch reads `input`.
bool can_overwrite(const Program& program, const Launch& launch, const View& input, const View& output);

// Lets each fused kernel write its outputs over inputs of the same layout that no later launch reads. Returns the
// indices of the launches that now work in place.
std::vector<int> overwrite_dying_inputs(Program& program);

}  // namespace traind
