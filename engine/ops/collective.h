#pragma once

// An asynchronous all-reduce over the ranks of a job, as two ops, so that other work can overlap the communication. The
// two ops work in place: their result is their input's memory, and nothing else may use the input.

#include "engine/graph/graph.h"

namespace traind {

// All-reduces finish in the order in which they began, and at most this many are in flight.
constexpr int kSumsInFlight = 2;

extern const OpDef kBeginSum;
extern const OpDef kFinishSum;

// `bucket` is a concat of fp32 vectors. The result may only be passed to finish_sum().
Value begin_sum(Value bucket);
Value finish_sum(Value pending);

}  // namespace traind
