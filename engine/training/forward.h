#pragma once

// From a batch's fields to a model's outputs.

#include "engine/training/steps.h"

namespace traind {

// The field of `batch` that feeds one of the graph's inputs: the one of its name, else the photo, else a photo's class
// if the graph has its own loss and takes nothing else. Null if there is none.
const Field* field_for(const ModelInput& input, const StepConfig& config);

// Each of these two declares the fields of the batch as inputs, but for the task's target.

// The outputs that a built-in task learns from.
Value forward(Network& network, const StepConfig& config);

// Those of a graph's outputs that its signature lists. One that needs an input which the batch lacks is unset.
Values run_signature(Network& network, const StepConfig& config);

// The outputs of these names, each of which is a scalar or has one number for each sample, as [samples, names].
Value own_scores(Network& network, const StepConfig& config, const std::vector<std::string>& names);

// A graph that draws random numbers in evaluation, as a masked autoencoder does, gets the same ones in every pass.
Network evaluation_network(Graph& graph, const StepConfig& config, StateTable& state);

}  // namespace traind
