#pragma once

#include "engine/runtime/backend.h"

namespace traind {

// The CPU back end computes in fp32 on all the cores that the process may use, with their widest vectors. Results are
// bitwise reproducible for one build, kind of processor and number of cores.
std::unique_ptr<Backend> make_cpu_backend();

}  // namespace traind
