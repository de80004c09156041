#pragma once

// The graphs that a phase runs, for the planner and for those who run them.

#include "worker/config/recipe.h"

namespace traind {

// The graphs of one optimiser step. That is one graph or, with gradient accumulation: that of a micro-batch, that of a
// shorter last one if there is one, and that of the update. Adds the state that they name to `table`.
std::vector<Graph> step_graphs(const Recipe& recipe, const Phase& phase, StateTable& table);

// How often a step runs the graph at `index`.
int64_t runs_per_step(const Phase& phase, size_t index);

// The graph that validates on `feed`.
Graph validation_graph(const Feed& feed, const StepConfig& config, StateTable& table);

// That of the batch that is short, if there is one and it cannot be padded.
std::optional<Graph> short_validation_graph(const Feed& feed, StepConfig config, StateTable& table);

// A validation lists this many classes at most.
inline constexpr int64_t kMostListedClasses = 4096;

ScorerOptions scorer_options(const Feed& feed, const StepConfig& config, bool keeps_confusion = false);

// The host memory that validating on `feed` takes, the set itself aside.
int64_t validation_bytes(const Feed& feed, const StepConfig& config, bool keeps_confusion = false);

}  // namespace traind
