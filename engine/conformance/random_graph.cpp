#include <fmt/core.h>

#include "engine/conformance/case.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/matmul.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"

namespace traind::conformance {
namespace {

// Grows a pool of values that all broadcast to one cube. Every step is smooth and keeps magnitudes near 1, so that
// differences in rounding stay small.
class Generator {
 public:
  Generator(Builder& builder, uint64_t seed) : builder_(builder), random_{seed}, side_(2 + random_.below(27)) {}

  Value run() {
    pool_.push_back(builder_.input(cube()));
    for (int64_t steps = 10 + random_.below(30); steps > 0; --steps) pool_.push_back(step());
    Value total = pool_.front();
    for (const Value value : pool_) {
      if (value.id() == pool_.back().id() || random_.below(3) == 0) total = total + value;
    }
    return total;
  }

 private:
  Shape cube() const { return {side_, side_, side_}; }

  // Picks a value from the pool, usually a recent one, so that chains form.
  Value pick() {
    const int64_t reach = random_.below(3) == 0 ? std::ssize(pool_) : std::min<int64_t>(std::ssize(pool_), 2);
    return pool_[pool_.size() - 1 - random_.below(reach)];
  }

  Shape thinned(Shape shape) {
    for (int axis = 0; axis < shape.rank(); ++axis) shape[axis] = random_.below(2) == 0 ? 1 : shape[axis];
    return shape;
  }

  Value rotate(Value x, Value y) {
    const int axis = static_cast<int>(random_.below(3));
    const int64_t cut = 1 + random_.below(side_ - 1);
    const Value tail = sin(slice(broadcast(x, cube()), axis, cut, side_ - cut));
    return concat({tail, slice(broadcast(y, cube()), axis, 0, cut)}, axis);
  }

  Value project(Value x) {
    const Value rows = reshape(broadcast(x, cube()), {side_ * side_, side_});
    return reshape(matmul(rows, builder_.input({side_, side_})), cube()) / static_cast<double>(side_);
  }

  Value step() {
    const Value x = pick();
    const Value y = pick();
    switch (random_.below(13)) {
      case 0: return builder_.input(thinned(cube()));
      case 1: return sin(x);
      case 2: return exp(x * -0.25) * 0.5;
      case 3: return sqrt(x * x + 1) - 1;
      case 4: return (x + y) * 0.5;
      case 5: return sin(x * y + pick());
      case 6: return x / (y * y + 1);
      case 7: return mean(x, thinned(x.shape()));
      case 8: {
        const auto [mean, variance] = moments(x, thinned(x.shape()));
        return (x - mean) / (variance + 1) + y * 0.5;
      }
      case 9: return permute(x, random_.below(2) == 0 ? Dims{2, 0, 1} : Dims{1, 0, 2});
      case 10: return rotate(x, y);
      case 11: return project(x);
      default: return x - y * 0.5;
    }
  }

  Builder& builder_;
  Random random_;
  int64_t side_;
  Values pool_;
};

}  // namespace

Case random_graph(uint64_t seed) {
  return {fmt::format("random graph {}", seed), [seed](Builder& builder) { return Generator(builder, seed).run(); }};
}

}  // namespace traind::conformance
