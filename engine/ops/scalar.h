#pragma once

// What a fused kernel can do at one position. Every back end implements exactly these.

#include <cstdint>

namespace traind {

enum class ScalarOp : uint8_t {
  kLoad,      // Reads one of the kernel's inputs.
  kConstant,  // A number known at compile time.
  kIndex,     // The position, counted densely over the kernel's domain.
  kCopy,
  kExp,
  kLog,
  kSqrt,
  kSin,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,  // NaN if the first operand is.
  kGreater,  // 1 or 0.
  kEqual,    // 1 or 0.
  kSelect,   // The second operand where the first is not 0, else the third.
};

enum class Reduction : uint8_t {
  kNone,
  kSum,
  kMax,
  kMoments,  // Two results: the mean and the biased variance.
};

}  // namespace traind
