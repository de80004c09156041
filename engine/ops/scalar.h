#pragma once

// What a fused kernel can do at one position. Every back end implements exactly these.
// A register holds a float, unless it comes from an i32 tensor or an integer op. Only the integer ops, kFromInteger,
// kCopy, kSelect's two choices and stores to i32 may read such a register, so a back end can keep its bits in a float.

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
  kSigmoid,
  kSilu,
  kGelu,  // The exact one, by the error function.
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,       // NaN if the first operand is.
  kGreater,       // 1 or 0.
  kEqual,         // 1 or 0.
  kSelect,        // The second operand where the first is not 0, else the third.
  kSiluGradient,  // The operands are x and dy.
  kGeluGradient,  // The operands are x and dy.

  // Hashes a key and a counter to a multiple of 2^-24 in [0, 1), equal on every back end. On the operands' fp32 bits,
  // it is the upper 24 bits of scramble(scramble(key + 1) ^ counter). The result can itself be a key.
  kRandom,

  kCos,
  kFloor,

  kToInteger,  // Truncates and saturates. NaN gives 0.
  kFromInteger,
  kIntegerAdd,  // Integer arithmetic wraps.
  kIntegerSubtract,
  kIntegerMultiply,
  kIntegerDivide,   // Truncates. A divisor of 0 gives 0.
  kIntegerGreater,  // The float 1 or 0.
  kIntegerEqual,    // The float 1 or 0.
};

// Wellons's lowbias32 hash is x ^= x >> 16, x *= first, x ^= x >> 15, x *= second, x ^= x >> 16.
constexpr uint32_t kScrambleFirst = 0x7feb352d;
constexpr uint32_t kScrambleSecond = 0x846ca68b;

enum class Reduction : uint8_t {
  kNone,
  kSum,
  kMax,
  kMoments,  // Two results: the mean and the biased variance.
};

}  // namespace traind
