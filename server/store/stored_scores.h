#pragma once

#include "traind/v1/job.pb.h"

namespace traind {

// Up to schema 3, a score that did not apply was stored as 0, as a true 0 was. This leaves exactly those set that apply
// to the job. `has_dice` says whether any of its validations has a Dice above 0: for an ONNX graph, nothing else may
// tell that it segments.
void mark_applicable_scores(v1::Validation& validation, const v1::JobSpec& spec, bool has_dice);

}  // namespace traind
