#pragma once

// Changes to a GPU's program that save launches and traffic. See "A GPU" in docs/architecture.md.

#include <set>

#include "engine/backends/gpu/device.h"
#include "engine/memory/plan.h"

namespace traind::gpu {

// Target::combine().
void combine(Program& program, const DeviceInfo& device, const Target& target);

// Target::batch(): gives small passes that do not depend on each other one launch.
void batch_small_passes(Program& program, const DeviceInfo& device);

// The rest are the stages of combine(). They leave alone the passes that write `on_load`, the buffers that a product
// will compute as it loads them.

// Drops each store of a value that an earlier pass has stored, bit for bit, and reads that one. The planner derives the
// value again if the budget needs that.
void keep_rederived(Program& program, const std::set<BufferId>& on_load);

// Merges passes that read or write the same tensor, where that saves reading it.
void merge_passes(Program& program, const std::set<BufferId>& on_load);

// Lets a pass compute the per-channel or per-row values that it uses, so that it does not wait for a small launch.
void inline_small_passes(Program& program, const std::set<BufferId>& on_load);

}  // namespace traind::gpu
