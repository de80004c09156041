#include "engine/data/crc32c.h"

#include <isa-l/crc.h>

#include <algorithm>

namespace traind {

// ISA-L counts in an int, and inverts neither the first value nor the last.
uint32_t crc32c(std::span<const std::byte> bytes, uint32_t crc_so_far) {
  uint32_t crc = ~crc_so_far;
  while (!bytes.empty()) {
    const size_t count = std::min<size_t>(bytes.size(), 1 << 30);
    crc = crc32_iscsi(reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data())), static_cast<int>(count),
                      crc);
    bytes = bytes.subspan(count);
  }
  return ~crc;
}

}  // namespace traind
