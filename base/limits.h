#pragma once

#include <cstdint>

namespace traind {

// The most outputs that a model may have. A float holds every label below it exactly.
inline constexpr int64_t kMaxClasses = 1'000'000;

}  // namespace traind
