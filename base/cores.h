#pragma once

#include <vector>

namespace traind {

// Tells a worker its share of the cores.
inline constexpr const char* kCoresVariable = "TRAIND_WORKER_CORES";

// The cores that the calling thread may run on.
std::vector<int> allowed_cores();

// How many threads this process can keep busy: a worker's share, or else its allowed cores within its CPU quota.
int usable_cores();

}  // namespace traind
