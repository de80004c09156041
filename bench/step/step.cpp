// Times one training step of a built-in model on the CPU, launch by launch, with no daemon and no loader.

#include <CLI/CLI.hpp>

#include "bench/step/profile.h"

int main(int argc, char** argv) {
  traind::bench::StepOptions options;
  CLI::App app("Times a training step on the CPU, by kind of kernel.");
  app.add_option("model", options.model)->required();
  app.add_option("batch", options.batch)->required()->check(CLI::PositiveNumber);
  app.add_option("size", options.size)->required()->check(CLI::PositiveNumber);
  app.add_option("--steps", options.steps, "Each launch counts with its best time")->check(CLI::PositiveNumber);
  app.add_option("--top", options.top, "How many of the slowest launches to list");
  app.add_option("--only", options.only, "Run only the kinds whose name contains this");
  CLI11_PARSE(app, argc, argv);
  return traind::bench::profile_step(options);
}
