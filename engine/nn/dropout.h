#pragma once

// A dropout mask is a function of the seed, the step, the sample's place in the whole batch, the module's name and the
// position. So a mask can be recomputed, and neither a resume nor gradient accumulation changes it.

#include "engine/nn/scope.h"

namespace traind {

// Returns the value for Network::sample_keys. `step` and `first_sample` are scalars.
Value sample_keys(uint64_t seed, Value step, Value first_sample, int64_t count);

// The module's own random keys, one for each sample. The network must have its sample_keys.
Value module_keys(const Scope& scope);

// Uniform in [0, 1), and the module's own. Each sample draws an equal run of the elements. If they cannot be shared out
// so, the first sample draws them all.
Value uniform_draws(const Scope& scope, const Shape& shape);

// `x` is [samples, features]. Dropout and DropPath do nothing in evaluation.
Value dropout(const Scope& scope, Value x, double rate);

// Stochastic depth: the residual branch of block i is dropped, for a whole sample, at a rate of i * rate_per_block.
// One kernel draws the masks of all blocks, so their rates do not give each block a kernel of its own.
class DropPath {
 public:
  DropPath(const Scope& scope, int blocks, double rate_per_block);

  Value operator()(int block, Value branch) const;

 private:
  Value factors_;  // [blocks, samples]; unset if nothing is dropped.
};

}  // namespace traind
