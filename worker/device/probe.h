#pragma once

#include "base/gpu_features.h"
#include "traind/internal/worker.pb.h"

namespace traind {

// Asks each vendor's driver for its GPUs. Opens the first of each model, to try its libraries and measure its context.
internal::Probe probe_gpus(const internal::ProbeTask& task);

// `traind-worker --hold`, which probe_gpus() starts: opens the GPU, writes a line, and waits for the end of its input.
void hold_gpu(std::string_view device, const GpuFeatures& disabled);

}  // namespace traind
