#pragma once

// Runs a compound launch's steps one after another, each on a kernel of its own.

#include "engine/passes/compound.h"
#include "engine/runtime/backend.h"

namespace traind::gpu {

// `whole` are the compound launch's addresses.
Addresses step_addresses(const Compound& compound, const Step& step, const Addresses& whole);

std::unique_ptr<Kernel> make_steps_kernel(const Compound& compound, std::vector<std::shared_ptr<Kernel>> kernels);

}  // namespace traind::gpu
