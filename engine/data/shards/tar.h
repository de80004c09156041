#pragma once

// The members of a tar file in the ustar, pax, GNU or V7 layout.

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "engine/data/shards/shard_stream.h"

namespace traind {

inline constexpr int64_t kTarBlockBytes = 512;

struct TarMember {
  // Without any "./" or "/" at its start.
  std::string name;
  // Of its own header, which its bytes follow.
  int64_t offset = 0;
  int64_t bytes = 0;
  // Whether it is a link or a sparse file, whose content does not simply follow its header.
  bool is_indirect = false;
};

// Whether this is a whole header that has the checksum which it states.
bool is_tar_header(std::string_view block);

// Calls `visit` with each file, with the stream at the file's bytes, which it may take. Refuses a bad header, and a tar
// file that ends before its end marker.
void for_each_tar_member(ShardStream& stream, const std::function<void(const TarMember&)>& visit);

}  // namespace traind
