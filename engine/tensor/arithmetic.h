#pragma once

#include <cstdint>

namespace traind {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// The extent of the fewest, near-equal blocks of at most `limit` that cover `extent`.
constexpr int64_t even_block(int64_t extent, int64_t limit) { return ceil_div(extent, ceil_div(extent, limit)); }

}  // namespace traind
