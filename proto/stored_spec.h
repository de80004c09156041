#pragma once

#include "traind/v1/job.pb.h"

namespace traind {

// Writes down the split, the preprocessing and the moving average that a resolved spec implied before it had fields for
// them, so that its job goes on as it began. Changes nothing in a spec that has them.
void upgrade_stored_spec(v1::JobSpec& spec);

// Fills the map of scores of a validation that was stored without one.
void upgrade_stored_validation(v1::Validation& validation);

}  // namespace traind
