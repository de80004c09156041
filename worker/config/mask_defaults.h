#pragma once

// What a job says of how its masks are read, and what it records of them.

#include "engine/data/format.h"
#include "engine/models/model.h"
#include "worker/artifacts/weights_file.h"
#include "worker/config/fields.h"

namespace traind {

// Checks `label_values`, `labels` and `ignore_label`, in the job's `data` or a phase's.
void resolve_label_values(v1::DataSpec& data, const std::string& prefix, const FormatDef& format, Warnings& warnings);

// A job that goes on from a segmenter's weights, or only applies them, keeps their classes whichever its data has.
// Images are converted to the channels of any weights.
void inherit_label_values(v1::JobSpec& job, const Model& model, const WeightsFile& weights);

// Writes down those of the training set, once the model's classes are known, so that every other set gets the same.
void record_label_values(v1::JobSpec& job, const DatasetInfo& train);

// The model's number of outputs, or 0 where the data decides it.
int64_t given_outputs(const v1::JobSpec& job, const Model& model);

}  // namespace traind
