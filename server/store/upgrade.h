#pragma once

#include "traind/v1/job.pb.h"

// Fills in what an older database or a checkpoint's manifest does not hold. This is the only part of the daemon that
// knows the names of tasks and formats.
namespace traind {

// Up to schema 3, a score that did not apply was stored as 0, as a true 0 was. This leaves exactly those set that apply
// to the job. `has_dice` says whether any of its validations has a Dice above 0: for an ONNX graph, nothing else may
// tell that it segments.
void mark_applicable_scores(v1::Validation& validation, const v1::JobSpec& spec, bool has_dice);

// Gives a manifest's validation its map of scores, whichever release wrote it.
void upgrade_manifest_validation(v1::Validation& validation, const v1::JobSpec& spec);

// Upgrades the job's spec and validation, and derives what a plan would have told: the task, where the job shows it,
// and what Predict takes and gives.
void upgrade_stored_job(v1::Job& job);

// Whether an earlier release computed one of these scores by another rule: its Dice counted absent classes.
bool has_redefined_score(const v1::Validation& validation);

}  // namespace traind
