#pragma once

// All that a job needs to know of one shard without reading it. It depends on the shard's bytes and on the
// IndexOptions alone.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/data/photo_set.h"

namespace traind {

enum class ShardKind : uint8_t { kTar, kTfRecord };

struct IndexOptions {
  // The extension, JSON key or feature that holds each. Where one is empty, the shard's first sample decides.
  std::string photo_field;
  std::string label_field;
  // Whether a photo may have bands or pages that are left out.
  bool drops_alpha = false;
};

struct ShardSample {
  // A member with its header, or a whole record.
  int64_t offset = 0;
  uint32_t bytes = 0;
  // Counted from `offset`.
  uint32_t photo_start = 0;
  // As hash_of gives it for a file with the photo's bytes.
  uint64_t photo_hash = 0;
  uint32_t photo_bytes = 0;
  // Image::Header::buffer_bytes, rounded up.
  uint32_t decoder_kib = 0;
  // Its place in the index's labels, or -1 if the sample is damaged.
  int32_t label = -1;
  // Its place in the index's keys. A record has no key, so its start is its number.
  uint32_t key_start = 0;
  uint16_t key_bytes = 0;
  PhotoTraits traits;
};

// As the shard has it.
struct StoredLabel {
  std::string text;
  // The name that the sample gives its class beside that. Empty if it gives none.
  std::string name;

  auto operator<=>(const StoredLabel&) const = default;
};

struct ShardIndex {
  // Unique within the shard.
  std::string key_of(const ShardSample& sample) const;

  ShardKind kind = ShardKind::kTar;
  // Empty if no sample could be read.
  std::string label_field;
  // By rising offset.
  std::vector<ShardSample> samples;
  std::string keys;
  std::vector<StoredLabel> labels;
  // Why a sample cannot be read, by its offset.
  std::map<int64_t, std::string> damage;
};

// Reads the shard once, from its start to its end. Refuses one that is compressed or truncated, one whose damage hides
// the samples after it, and one whose samples lack labels or could have several.
ShardIndex build_index(const File& shard, const IndexOptions& options, int64_t block_bytes);

// With a checksum. Parsing gives nothing for bytes that were not written so.
std::string serialise_index(const ShardIndex& index);
std::optional<ShardIndex> parse_index(std::string_view bytes);

}  // namespace traind
