#pragma once

#include <span>

#include "worker/artifacts/inventory.h"
#include "worker/link/reporter.h"

namespace traind {

// A sample is hashed when it is first read. Hashing a bounded amount before that makes an edit to any sample of a small
// set show, however early the job is paused. Returns early if the job is suspended.
void hash_ahead(std::span<const UsedSet> sets, Reporter& reporter);

}  // namespace traind
