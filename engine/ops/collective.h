#pragma once

// A sum over the ranks of a job, in two halves, so that other work can run while the values travel. Both work in
// place: their result is their input's memory, and nothing else may use the input.

#include "engine/graph/graph.h"

namespace traind {

// Sums finish in the order in which they began, and at most this many are under way.
constexpr int kSumsInFlight = 2;

extern const OpDef kBeginSum;
extern const OpDef kFinishSum;

// `bucket` is a concat of fp32 vectors. The result is only good for finish_sum().
Value begin_sum(Value bucket);
Value finish_sum(Value pending);

}  // namespace traind
