#pragma once

#include <memory>

#include "engine/data/dataset.h"
#include "engine/models/model.h"
#include "traind/v1/job_spec.pb.h"

namespace traind {

// Noise with the types of a resolved job's data, in any shape. It fills one batch of every phase.
std::shared_ptr<const Dataset> make_stand_in(const v1::JobSpec& job, const Model& model);

}  // namespace traind
