#pragma once

#include <map>
#include <memory>

#include "engine/models/model.h"
#include "worker/artifacts/weights_file.h"
#include "worker/config/fields.h"
#include "worker/config/locations.h"

namespace traind {

// What a graph's file says beside the model.
struct GraphFacts {
  // Set if `export` wrote the file: its classes and its preprocessing, without any tensor.
  std::shared_ptr<const WeightsFile> exported;
  // At submit, the outputs after the first, by their number of channels.
  std::map<int64_t, std::string> other_outputs;
};

// Those of the job's own checkpoint, else of resume_from, else model.weights. Null if there are none.
std::shared_ptr<const WeightsFile> starting_weights(const v1::JobSpec& job, const Locations& locations);

// The built-in model that `spec` names, or its graph. A graph comes from the job's own copy. For a job that is being
// submitted it comes from model.onnx, which becomes absolute, and the copy is made.
std::shared_ptr<const Model> open_model(v1::JobSpec& spec, const Locations& locations, Warnings& warnings,
                                        GraphFacts* facts = nullptr);

}  // namespace traind
