#include "engine/nn/dropout.h"

#include <xxhash.h>

#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"
#include "engine/tensor/random.h"

namespace traind {
namespace {

// The upper bits of a hash, as many as fp32 holds.
Value as_key(Graph& graph, uint64_t hash) { return constant(graph, static_cast<double>(hash >> 40)); }

// The dropout mask: 0 where a value is dropped, and 1 / (1 - rate) elsewhere.
Value factors(Value draws, Value rate) {
  const Value kept = 1.0 - greater(rate, draws);
  return kept / (1.0 - rate);
}

}  // namespace

Value sample_keys(uint64_t seed, Value step, Value first_sample, int64_t count) {
  Graph& graph = step.graph();
  const Value job_key = as_key(graph, Random{seed}.next());
  const Value step_key = random_uniform(job_key, cast(step, DType::kF32));
  const Value first = cast(first_sample, DType::kF32);
  return random_uniform(step_key, iota(graph, count) + first);
}

Value module_keys(const Scope& scope) {
  Network& network = scope.network();
  network.graph.set_label(scope.path());
  return random_uniform(network.sample_keys,
                        as_key(network.graph, XXH3_64bits(scope.path().data(), scope.path().size())));
}

Value uniform_draws(const Scope& scope, const Shape& shape) {
  Value keys = module_keys(scope);
  if (shape.count() % keys.shape()[0] != 0) keys = slice(keys, 0, 0, 1);
  const int64_t runs = keys.shape()[0];
  keys = reshape(keys, {runs, 1});
  return reshape(random_uniform(keys, iota(keys.graph(), shape.count() / runs)), shape);
}

Value dropout(const Scope& scope, Value x, double rate) {
  if (!scope.is_training() || rate == 0) return x;
  const Value draws = uniform_draws(scope, x.shape());
  return x * factors(draws, constant_like(x, rate));
}

DropPath::DropPath(const Scope& scope, int blocks, double rate_per_block) {
  if (!scope.is_training() || rate_per_block == 0) return;
  const Value keys = module_keys(scope);
  const Value block = reshape(iota(keys.graph(), blocks), {blocks, 1});
  const Value rates = block * rate_per_block;
  factors_ = factors(random_uniform(keys, block), rates);
}

Value DropPath::operator()(int block, Value branch) const {
  if (!factors_ || block == 0) return branch;
  Shape per_sample = Shape::filled(branch.shape().rank(), 1);
  per_sample[0] = branch.shape()[0];
  return branch * reshape(slice(factors_, 0, block, 1), per_sample);
}

}  // namespace traind
