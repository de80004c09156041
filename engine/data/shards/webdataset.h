#pragma once

#include "engine/data/shards/shard_index.h"
#include "engine/data/shards/shard_stream.h"

namespace traind {

// A sample is the members that have one key, in whatever order they come. A key is a name up to the first dot after its
// last slash, unless a photo and a label share more of it, as "cat.12.jpg" and "cat.12.cls" do.
ShardIndex index_webdataset(ShardStream& stream, const IndexOptions& options);

}  // namespace traind
