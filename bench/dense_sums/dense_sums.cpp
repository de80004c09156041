// Prints the seconds that the gradient of the dense sums takes, and its memory in tensors. compare_sums.py runs it.

#include <fmt/core.h>

#include <chrono>

#include "bench/dense_sums/graph.h"
#include "engine/backends/cpu/backend.h"
#include "engine/runtime/executor.h"

int main() {
  using namespace traind;
  const TensorType tensor{DType::kF32, {128, 128, 128, 10}};
  const auto backend = make_cpu_backend();
  StateTable table;
  const ProgramPlan plan = make_plan(dense_sums(tensor.shape, table), *backend);
  Allocator allocator(*backend);
  State state(allocator, table);
  state.initialize(0);
  Arena arena(allocator);
  arena.reserve(plan.arena_bytes);
  Executor executor(plan, state, arena);

  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int run = 0; run < 3; ++run) {
    const auto start = std::chrono::steady_clock::now();
    executor.run();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  fmt::print("{} {}\n", best.count(), static_cast<double>(allocator.stats().max_cached) / tensor.bytes());
}
