#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace traind {

// The Castagnoli CRC. Passing one part's result on with the next part gives that of both.
uint32_t crc32c(std::span<const std::byte> bytes, uint32_t crc_so_far = 0);

}  // namespace traind
