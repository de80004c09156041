#pragma once

#include "engine/backends/gpu/driver.h"

namespace traind::gpu {

// How our own plain kernels run a launch of any op. A product with fused passes runs step by step.
Recipe recipe_for(const Launch& launch, const DeviceInfo& device);

// Plans for a device, which need not be there. Without its vendor's platform, which must outlive the target, the
// libraries get no workspace of their own.
std::unique_ptr<Target> make_target(DeviceInfo device, const Platform* platform = nullptr);

}  // namespace traind::gpu
