#pragma once

// Each of these fills in the defaults of one part of a spec that has passed check_fields, and settles the fields that
// contradict each other.

#include <optional>

#include "engine/backends/gpu/device.h"
#include "engine/data/dataset.h"
#include "engine/tasks/task.h"
#include "worker/artifacts/weights_file.h"
#include "worker/config/fields.h"

namespace traind {

// The top level, the phases' epochs and batches, `memory` and `checkpoint`, once the data's format is known.
void resolve_run(v1::JobSpec& spec, const Model& model);

// `precision`, for this GPU or else a CPU. Throws kFailedPrecondition if the GPU lacks it.
void resolve_precision(v1::JobSpec& spec, const std::optional<gpu::DeviceInfo>& gpu, Warnings& warnings);

// `optimizer` and all of `schedule` but its warm-up, after resolve_run.
void resolve_optimizer(v1::JobSpec& spec, const Model& model, const WeightsFile* weights, Warnings& warnings);

// The warm-up of a schedule that lasts this many epochs.
void resolve_warmup(v1::JobSpec& spec, double epochs, Warnings& warnings);

// Whether the job must time itself to learn its number of steps. What follows from that number stays unset until then.
bool awaits_timing(const v1::JobSpec& spec);

// The parts of `model` that follow from its weights alone.
void inherit_model(v1::JobSpec& spec, const Model& model, const WeightsFile& weights);

// Refuses volumes for a model of images, and the reverse.
void check_kind_of_samples(const Model& model, const DatasetInfo& train);

// `model`, with the sizes that `train` implies. `weights` may be null.
void resolve_model(v1::JobSpec& spec, const Model& model, const TaskDef& task, const DatasetInfo& train,
                   const WeightsFile* weights);

// Whether the phases set the learning rate, and not `schedule`.
bool has_phase_rates(const v1::JobSpec& spec);

}  // namespace traind
