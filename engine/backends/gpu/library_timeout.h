#pragma once

#include <chrono>

#include "base/environment.h"
#include "base/text.h"

namespace traind::gpu {

// How long a vendor's library may take over one request before it counts as hung.
inline std::chrono::seconds library_timeout() {
  return std::chrono::seconds(parse_count(environment_variable("TRAIND_GPU_TIMEOUT")).value_or(120));
}

}  // namespace traind::gpu
