// Prints what planning a model's training step gives at several budgets, and how long it takes.

#include <fmt/core.h>

#include <ctime>
#include <utility>

#include "engine/backends/cpu/backend.h"
#include "engine/memory/planner.h"
#include "engine/training/steps.h"

namespace traind {
namespace {

double processor_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }
double mebibytes(int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

StepConfig config_of(const std::string& name, int64_t batch, int64_t size) {
  const Model& model = find_model(name);
  if (!model.segments) return default_step(model, {.num_classes = 1000}, {DType::kF32, {batch, size, size, 3}});
  return default_step(model, {.num_classes = 3}, {DType::kF32, model.batch_shape(batch, size, 1)});
}

void report(const std::string& name, int64_t batch, int64_t size, bool prints_program) {
  double start = processor_seconds();
  const auto print = [&](std::string_view budget, const ProgramPlan& plan) {
    const double now = processor_seconds();
    fmt::print("{:<24}{:>8}{:>11.1f}{:>12.2f}%{:>9.1f}%{:>10}{:>9.2f}\n", name, budget, mebibytes(plan.arena_bytes),
               100 * (mebibytes(plan.arena_bytes) / mebibytes(plan.peak_live_bytes()) - 1),
               100 * plan.recompute_fraction, plan.program.launches.size(), now - std::exchange(start, now));
  };
  StateTable table;
  const auto backend = make_cpu_backend();
  ProgramPlanner planner(training_graph(config_of(name, batch, size), {Sgd{}}, {.lr = 0.1}, table), *backend);
  print("none", planner.fastest());
  if (prints_program) return fmt::print("{}", to_string(planner.fastest().program));
  print("min", planner.smallest());
  for (const int percent : {75, 50, 35}) {
    print(fmt::format("{}%", percent), planner.within(planner.fastest().arena_bytes * percent / 100));
  }
}

}  // namespace
}  // namespace traind

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() < 3) {
    fmt::print(stderr, "usage: planning_bench BATCH SIZE MODEL... [--print]\n");
    return 2;
  }
  const bool prints_program = arguments.back() == "--print";
  fmt::print("{:<24}{:>8}{:>11}{:>13}{:>10}{:>10}{:>9}\n", "model", "budget", "arena MiB", "over bound", "repeated",
             "launches", "seconds");
  for (size_t index = 2; index < arguments.size() - (prints_program ? 1 : 0); ++index) {
    traind::report(arguments[index], std::stol(arguments[0]), std::stol(arguments[1]), prints_program);
  }
}
