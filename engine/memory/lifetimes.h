#pragma once

#include "engine/passes/program.h"

namespace traind {

// The launches [begin, end) during which a buffer holds data. Empty for one that takes no room in the arena.
struct Lifetime {
  int begin = 0;
  int end = 0;

  bool empty() const { return begin >= end; }
  bool overlaps(const Lifetime& other) const { return std::max(begin, other.begin) < std::min(end, other.end); }
};

// By buffer.
std::vector<Lifetime> find_lifetimes(const Program& program);

// Whether a fused launch may write `output` over `input`, if no later launch reads that.
bool can_overwrite(const Program& program, const Launch& launch, const View& input, const View& output);

// Lets each fused kernel write its outputs over inputs of the same layout that no later launch reads. Returns the
// launches that now do.
std::vector<int> overwrite_dying_inputs(Program& program);

}  // namespace traind
