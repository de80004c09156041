#pragma once

// The interpreter of fused kernels. It has one accumulator: a strip of eight vectors, which stays in the processor's
// registers while the whole program runs over it. So an operation costs one load a vector and no store, dispatch is
// paid once a strip, and memory is fetched while the strips before are computed.

#include <array>
#include <span>

#include "engine/backends/cpu/fused/vector_ops.h"
#include "engine/passes/fuse.h"

namespace traind::cpu {

// Below, x is the accumulator, and a to d are the operands in memory.
enum class Code : uint8_t {
  kEnd,

  // The codes of this group do not read x.
  kLoad,                 // x = a
  kNormalize,            // x = (a - b) * c + d
  kNormalizedSilu,       // x = silu((a - b) * c + d). The division hides the latency of the loads.
  kNormalizedSiluSlope,  // x = silu'((a - b) * c + d)

  kAdd,  // x = x + a, and so on.
  kSubtract,
  kSubtractFrom,  // x = a - x
  kMultiply,
  kDivide,
  kDivideInto,  // x = a / x
  kMaximum,
  kGreater,
  kEqual,
  kRelu,
  kSqrt,
  kSigmoid,
  kMultiplyAdd,  // x = x * a + b
  kAddProduct,   // x = a * b + x
  kSelect,       // x = x != 0 ? a : b
  kGate,         // x = x > 0 ? a : 0
  kGatedBy,      // x = a > 0 ? x : 0
  kSiluSlope,    // The derivative of SiLU at a, where x is a's sigmoid.
  kCall,         // x = function(x, a)

  // The codes of this group leave x unchanged.
  kStore,           // a = x
  kStream,          // a = x, as a non-temporal store. Whole vectors must be aligned.
  kSumInto,         // a = a + x
  kSumProductInto,  // a = a + x * b
  kSumCentredInto,  // a = a + x * (b - c)
  kMaxInto,         // a = max(a, x)
  kMomentsInto,     // Merges x into the means a and the sums of squared deviations b: Chan's formula for one value.
};

constexpr bool reads_accumulator(Code code) { return code > Code::kNormalizedSiluSlope; }

// Where an operand's strip is.
struct Place {
  enum Base {
    kStrip,        // Scratch memory, the same for all strips.
    kTile,         // Scratch memory, the same for all tiles.
    kFirstStream,  // Base kFirstStream + i is Sweep::streams[i].
  };

  int32_t base = kStrip;
  int32_t offset = 0;  // In floats.
};

struct Operation {
  Code code;
  std::array<Place, 4> operands;
  MapFunction function = nullptr;
};

// A tensor that the machine reads or writes where it lies.
struct Stream {
  float* at;
  int64_t tile_stride;
  int64_t lead;  // How far ahead to prefetch; 0 for not at all.
};

constexpr int kMaxOperands = 6 * kMaxFusedNodes + 1;  // More than the inputs and outputs of all nodes.

// A program's run over equal tiles.
struct Sweep {
  const Operation* program;
  float* scratch;
  std::span<Stream> streams;  // Running the sweep advances each stream past its tiles.
  int64_t tile_size;
  int64_t tiles = 1;
  int64_t tiles_before = 0;  // How many tiles kMomentsInto has merged already.
};

struct Machine {
  int64_t strip_size;  // In floats.
  void (*run)(const Sweep& sweep);
};

// Returns the interpreter for this processor's best instruction set.
Machine machine();

}  // namespace traind::cpu
