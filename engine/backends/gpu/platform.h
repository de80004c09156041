#pragma once

// Each vendor's code is a module that is loaded on demand, so that one set of programs starts on any machine.

#include <string_view>

#include "engine/backends/gpu/driver.h"

namespace traind::gpu {

// The platform in libtraind-NAME.so, such as "cuda" or "hip". It is looked for in the folder that $TRAIND_GPU_MODULES
// names, else in the `lib` beside the program's own folder. Thread-safe, and a module stays until the process ends.
// Throws kUnavailable, with the remedy, if the module was not built or a library that it needs is missing.
// This succeeds with no driver, as planning and compiling need none; Platform::devices() reports that.
Platform& load_platform(std::string_view name);

}  // namespace traind::gpu
