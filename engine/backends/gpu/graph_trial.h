#pragma once

#include "engine/backends/gpu/own_kernels.h"
#include "engine/backends/gpu/transfers.h"

namespace traind::gpu {

// Tries the driver's graphs on scratch memory. Throws, saying what went wrong, unless a capture runs nothing, and a
// replay runs its kernels in order, each with its own arguments, on what memory holds at that time.
void try_graphs(Driver& driver, OwnKernels& kernels, Transfers& transfers);

}  // namespace traind::gpu
