#pragma once

#include <memory>

#include "engine/models/model.h"
#include "worker/spec/fields.h"
#include "worker/spec/sources.h"

namespace traind {

// The built-in model that `spec` names, or its graph. A graph comes from the job's own copy. For a job that is being
// submitted it comes from model.onnx, which becomes absolute, and the copy is made.
std::shared_ptr<const Model> open_model(v1::JobSpec& spec, const Sources& sources, Warnings& warnings);

}  // namespace traind
