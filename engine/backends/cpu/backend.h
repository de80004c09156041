#pragma once

#include "engine/runtime/backend.h"

namespace traind {

// fp32 on all the cores that the process may use, with the widest vectors that they have. Results are the same to the
// bit for one build, kind of processor and number of cores.
std::unique_ptr<Backend> make_cpu_backend();

}  // namespace traind
