#pragma once

// The parts of a job that follow from a graph whose inputs are fed by name.

#include "engine/data/format.h"
#include "engine/training/steps.h"
#include "worker/config/fields.h"
#include "worker/config/locations.h"

namespace traind {

struct Phase;

// Whether the job's samples have an image, and so a size and channels. Its format must be known.
bool takes_image(const v1::JobSpec& job, const Model& model);

// For ScanRequest::inputs.
std::vector<Field> wanted_inputs(const Model& model, const FormatDef& format);

// Settles the format where the path alone would give another, and refuses what the job sets that the graph cannot use.
void resolve_named_sources(v1::JobSpec& job, const Model& model, const Locations& locations, Warnings& warnings);

// The model with the number of its outputs, for which the graph is tried on `train` if its file does not say.
Model with_classes(const v1::JobSpec& job, Model model, const TaskDef& task, const DatasetInfo& train);

// Refuses inputs that differ in an extent to which the graph gives one name. `set` is for the message.
void check_extents(const StepConfig& config, std::string_view set);
// Also refuses a set that lacks one of the inputs.
void check_inputs(const StepConfig& config, const std::string& set);

// Warns if the graph's own loss depends on how the phase divides its batch among micro-batches and ranks.
void warn_of_divided_batch(const Phase& phase, Warnings& warnings);

// The names of the graph's loss and scores. Refuses too many, or one that is no text.
std::vector<std::string> own_score_names(const StepConfig& config);

// Fills in `validation.mode` for one of those, if its name tells whether more is better, and otherwise asks for it.
void resolve_own_mode(v1::ValidationSpec& validation);

}  // namespace traind
