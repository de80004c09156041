#pragma once

#include "base/file.h"
#include "engine/data/shards/shard_index.h"

namespace traind {

// The most of a sample that is in memory at a time. A smaller one is fetched by a single read.
inline constexpr int64_t kSampleWindowBytes = 1 << 20;

// Gives the sample's photo as a file, whose version is the photo's hash. It reads only the sample's range of `shard`.
// Throws kDataLoss for a bad checksum, and kFailedPrecondition if the shard `was_written` since it was indexed and now
// has another photo there.
File open_sample(File shard, ShardKind kind, const ShardSample& sample, bool was_written, std::filesystem::path path);

}  // namespace traind
