#pragma once

// A record is its length in 8 bytes, a checksum of those, that many bytes of a tf.train.Example, and their checksum.

#include <cstdint>
#include <string_view>

#include "engine/data/shards/shard_index.h"
#include "engine/data/shards/shard_stream.h"

namespace traind {

inline constexpr int64_t kRecordHeaderBytes = 12;
inline constexpr int64_t kRecordFooterBytes = 4;

// Whether this is a whole header whose length has the checksum that it states.
bool is_record_header(std::string_view header);
// Whether `footer` is the checksum of data with this CRC-32C.
bool is_record_footer(std::string_view footer, uint32_t crc);

ShardIndex index_tfrecords(ShardStream& stream, const IndexOptions& options);

}  // namespace traind
