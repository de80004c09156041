#pragma once

#include "engine/data/format.h"

namespace traind {

// A PhotoSet whose samples are numbered in the order of their shards, and are called SHARD/KEY. Once it is open, only
// reading a sample reads a shard.
std::shared_ptr<const Dataset> scan_shards(const ScanRequest& request);

}  // namespace traind
