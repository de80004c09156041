#pragma once

// Parts of the lines of a job's log.

#include "traind/v1/job.pb.h"
#include "worker/config/recipe.h"

namespace traind {

// Such as "size 224 x 224, batch 64 in micro-batches of 16".
std::string describe_batch(const Phase& phase, const v1::PhasePlan& plan);

// Such as ", top1 0.9000, top5 0.9900", with the score called `first` first.
std::string describe_scores(const v1::Validation& validation, std::string_view first);

}  // namespace traind
