#pragma once

// Each of these fills in the defaults of one part of a spec that has passed check_fields, and settles the fields that
// contradict each other.

#include <optional>

#include "engine/backends/gpu/device.h"
#include "engine/data/dataset.h"
#include "worker/spec/fields.h"

namespace traind {

// The top level, the phases' epochs and batches, `memory` and `checkpoint`.
void resolve_run(v1::JobSpec& spec);

// `precision`, for this GPU or else a CPU. Throws kFailedPrecondition if the GPU lacks it.
void resolve_precision(v1::JobSpec& spec, const std::optional<gpu::DeviceInfo>& gpu, Warnings& warnings);

// `optimizer` and `schedule`, after resolve_run.
void resolve_optimizer(v1::JobSpec& spec, Warnings& warnings);

// `model` and `loss`, and the sizes that `train` implies.
void resolve_model(v1::JobSpec& spec, const DatasetInfo& train, Warnings& warnings);

// `validation`, after resolve_model.
void resolve_validation(v1::JobSpec& spec, bool has_validation_set, Warnings& warnings);

// Whether the phases set the learning rate, and not `schedule`.
bool has_phase_rates(const v1::JobSpec& spec);

}  // namespace traind
