#pragma once

// What a graph with a signature gives. Its file need not say, so these try it out on the samples of the config's batch.

#include "engine/training/steps.h"

namespace traind {

// The extent of the logits that a built-in task learns from.
int64_t count_logits(StepConfig config);

// The names of the outputs that are one number for the whole batch, the loss included.
std::vector<std::string> scalar_outputs(const StepConfig& config);

// The outputs that have the samples first, each with one sample's type.
std::vector<Field> sample_outputs(const StepConfig& config);

// Whether the graph compares the samples of a batch in pairs, as a contrastive loss does. False if its batch is fixed.
bool compares_samples(const StepConfig& config);

inline std::string output_port(std::string_view output) { return "output: " + std::string(output); }

// The batch -> each of `outputs` under its output_port(), and any ports::kFailedCheck. It changes no state.
Graph outputs_graph(const StepConfig& config, const std::vector<Field>& outputs, StateTable& state);

}  // namespace traind
