#include "engine/backends/cpu/fused/machine.h"

#include "engine/backends/cpu/lookahead.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/backends/cpu/fused/machine.cpp"
#include <hwy/foreach_target.h>  // Must come before the other headers of Highway.

#include "engine/backends/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace traind::cpu::HWY_NAMESPACE {
namespace {

constexpr int kStripVectors = 8;

template <typename Tag, int Count>
class Accumulator {
 public:
  using V = hn::Vec<Tag>;
  using Group = Pack<Tag, std::min(Count, kPackVectors)>;
  static constexpr Tag kTag{};
  static constexpr int64_t kStep = hn::MaxLanes(kTag);

  HWY_INLINE Accumulator() : x_(0) {}

  // Calls body(vector, its offset in the strip).
  template <typename Body>
  HWY_INLINE void each(Body body) {
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) body(x_.parts[i], i * kStep);
  }

  template <typename Function>
  HWY_INLINE void update(const float* a, Function function) {
    each([&](V& x, int64_t at) HWY_ATTR { x = function(x, hn::LoadU(kTag, a + at)); });
  }

  template <typename Function>
  HWY_INLINE void update(const float* a, const float* b, Function function) {
    each([&](V& x, int64_t at) HWY_ATTR { x = function(x, hn::LoadU(kTag, a + at), hn::LoadU(kTag, b + at)); });
  }

  template <typename Function>
  HWY_INLINE void write(float* a, Function function) {
    each([&](V x, int64_t at) HWY_ATTR { hn::StoreU(function(x, hn::LoadU(kTag, a + at)), kTag, a + at); });
  }

  HWY_INLINE void stream(float* a) const { x_.stream(a); }

  // Sets each pack of the strip to function(its values, its offset).
  template <typename Function>
  HWY_INLINE void update_packs(Function function) {
#pragma GCC unroll 8
    for (int first = 0; first < Count; first += Group::kCount) {
      const Group result = function(Group::of([&](int i) HWY_ATTR { return x_[first + i]; }), first * kStep);
      for (int i = 0; i < Group::kCount; ++i) x_.parts[first + i] = result[i];
    }
  }

  // Sets the strip to activation((a - b) * c + d).
  template <typename Activation>
  HWY_INLINE void normalize(const float* a, const float* b, const float* c, const float* d, Activation activation) {
    update_packs([&](const Group& /*x*/, int64_t at) HWY_ATTR {
      return activation(
          (Group::load(a + at) - Group::load(b + at)).times_plus(Group::load(c + at), Group::load(d + at)));
    });
  }

  // a += x * factor(offset)
  template <typename Factor>
  HWY_INLINE void sum_products(float* a, Factor factor) {
    each([&](V x, int64_t at)
             HWY_ATTR { hn::StoreU(hn::MulAdd(x, factor(at), hn::LoadU(kTag, a + at)), kTag, a + at); });
  }

  HWY_INLINE void call(MapFunction function, const float* a) {
    HWY_ALIGN float values[Count * kStep];
    x_.store(values);
    function(values, values, a, Count * kStep);
    x_ = x_.load(values);
  }

  // `share` is one over the number of values, this one included.
  HWY_INLINE void merge_moments(float* means, float* squares, const float& share) {
    const V weight = hn::Set(kTag, share);
    each([&](V x, int64_t at) HWY_ATTR {
      const V before = hn::LoadU(kTag, means + at);
      const V gap = hn::Sub(x, before);
      const V after = hn::MulAdd(gap, weight, before);
      hn::StoreU(after, kTag, means + at);
      hn::StoreU(hn::MulAdd(gap, hn::Sub(x, after), hn::LoadU(kTag, squares + at)), kTag, squares + at);
    });
  }

 private:
  Pack<Tag, Count> x_;
};

template <typename Tag, int Count>
HWY_INLINE void run_strip(const Operation* operation, float* const* bases, const float& share) {
  using V = hn::Vec<Tag>;
  using Group = typename Accumulator<Tag, Count>::Group;
  static constexpr Tag kTag;
  const auto add = [](V x, V a) HWY_ATTR { return hn::Add(x, a); };
  const auto maximum = [](V x, V a) HWY_ATTR { return hn::IfThenElse(hn::Lt(x, a), a, x); };
  const auto gate = [](V x, V a) HWY_ATTR { return hn::IfThenElseZero(hn::Gt(x, hn::Zero(kTag)), a); };
  const auto one_where = [](auto mask) HWY_ATTR { return hn::IfThenElseZero(mask, hn::Set(kTag, 1)); };
  const auto same = [](const Group& x) HWY_ATTR { return x; };
  const auto sigmoid = [](const Group& x, int64_t /*at*/) HWY_ATTR { return Group(1) / sigmoid_divisor(x); };
  const auto silu = [](const Group& x) HWY_ATTR { return x / sigmoid_divisor(x); };
  const auto slope = [](const Group& x) HWY_ATTR {
    const Group gates = Group(1) / sigmoid_divisor(x);
    return Group::of([&](int i) HWY_ATTR { return silu_slope(gates[i], x[i]); });
  };

  Accumulator<Tag, Count> strip;
  for (;; ++operation) {
    const auto operand = [&](int i) { return bases[operation->operands[i].base] + operation->operands[i].offset; };
    float* const a = operand(0);
    switch (operation->code) {
      using enum Code;
      case kEnd: return;
      case kLoad: strip.update(a, [](V, V a) HWY_ATTR { return a; }); break;
      case kNormalize: strip.normalize(a, operand(1), operand(2), operand(3), same); break;
      case kNormalizedSilu: strip.normalize(a, operand(1), operand(2), operand(3), silu); break;
      case kNormalizedSiluSlope: strip.normalize(a, operand(1), operand(2), operand(3), slope); break;
      case kStore: strip.each([=](V x, int64_t at) HWY_ATTR { hn::StoreU(x, kTag, a + at); }); break;
      case kStream: strip.stream(a); break;
      case kAdd: strip.update(a, add); break;
      case kSubtract: strip.update(a, [](V x, V a) HWY_ATTR { return hn::Sub(x, a); }); break;
      case kSubtractFrom: strip.update(a, [](V x, V a) HWY_ATTR { return hn::Sub(a, x); }); break;
      case kMultiply: strip.update(a, [](V x, V a) HWY_ATTR { return hn::Mul(x, a); }); break;
      case kDivide: strip.update(a, [](V x, V a) HWY_ATTR { return hn::Div(x, a); }); break;
      case kDivideInto: strip.update(a, [](V x, V a) HWY_ATTR { return hn::Div(a, x); }); break;
      case kMaximum: strip.update(a, maximum); break;
      case kGreater: strip.update(a, [=](V x, V a) HWY_ATTR { return one_where(hn::Gt(x, a)); }); break;
      case kEqual: strip.update(a, [=](V x, V a) HWY_ATTR { return one_where(hn::Eq(x, a)); }); break;
      case kRelu:
        strip.each([](V& x, int64_t) HWY_ATTR { x = hn::IfThenZeroElse(hn::Lt(x, hn::Zero(kTag)), x); });
        break;
      case kSqrt: strip.each([](V& x, int64_t) HWY_ATTR { x = hn::Sqrt(x); }); break;
      case kSigmoid: strip.update_packs(sigmoid); break;
      case kMultiplyAdd: strip.update(a, operand(1), [](V x, V a, V b) HWY_ATTR { return hn::MulAdd(x, a, b); }); break;
      case kAddProduct: strip.update(a, operand(1), [](V x, V a, V b) HWY_ATTR { return hn::MulAdd(a, b, x); }); break;
      case kSelect:
        strip.update(a, operand(1),
                     [](V x, V a, V b) HWY_ATTR { return hn::IfThenElse(hn::Eq(x, hn::Zero(kTag)), b, a); });
        break;
      case kGate: strip.update(a, gate); break;
      case kGatedBy: strip.update(a, [=](V x, V a) HWY_ATTR { return gate(a, x); }); break;
      case kSiluSlope: strip.update(a, [](V x, V a) HWY_ATTR { return silu_slope(x, a); }); break;
      case kCall: strip.call(operation->function, a); break;
      case kSumInto: strip.write(a, add); break;
      case kSumProductInto:
        strip.sum_products(a, [b = operand(1)](int64_t at) HWY_ATTR { return hn::LoadU(kTag, b + at); });
        break;
      case kSumCentredInto:
        strip.sum_products(a, [b = operand(1), c = operand(2)](int64_t at)
                                  HWY_ATTR { return hn::Sub(hn::LoadU(kTag, b + at), hn::LoadU(kTag, c + at)); });
        break;
      case kMaxInto: strip.write(a, [=](V x, V a) HWY_ATTR { return maximum(a, x); }); break;
      case kMomentsInto: strip.merge_moments(a, operand(1), share); break;
      default: __builtin_unreachable();
    }
  }
}

// Runs as many strips of this size as fit in the rest of the tile, and returns where they end.
template <typename Tag, int Count>
HWY_NOINLINE HWY_FLATTEN int64_t run_strips(const Sweep& sweep, int64_t column, const float& share) {
  constexpr int64_t kSize = Count * hn::MaxLanes(Tag());
  float* bases[Place::kFirstStream + kMaxOperands];
  bases[Place::kStrip] = sweep.scratch;
  for (; column + kSize <= sweep.tile_size; column += kSize) {
    bases[Place::kTile] = sweep.scratch + column;
    float** base = bases + Place::kFirstStream;
    for (const Stream& stream : sweep.streams) {
      *base++ = stream.at + column;
      if (stream.lead != 0) Lookahead{stream.at + column + stream.lead, kSize}.advance();
    }
    run_strip<Tag, Count>(sweep.program, bases, share);
  }
  return column;
}

// A program that only takes a stream's moments is bound by its stores, so this takes the moments of a block of tiles in
// registers, and merges those. Returns how many tiles it has done.
int64_t take_moments_in_blocks(const Sweep& sweep) {
  constexpr int kBlock = 8;
  constexpr Wide kTag;
  const Operation* program = sweep.program;
  const int64_t size = sweep.tile_size;
  if (program[0].code != Code::kLoad || program[0].operands[0].base != Place::kFirstStream ||
      program[1].code != Code::kMomentsInto || program[2].code != Code::kEnd || size % kLanes != 0) {
    return 0;
  }
  float* means = sweep.scratch + program[1].operands[0].offset;
  float* squares = sweep.scratch + program[1].operands[1].offset;
  Stream& stream = sweep.streams[0];
  const int64_t stride = stream.tile_stride;
  int64_t tile = 0;
  for (; tile + kBlock <= sweep.tiles; tile += kBlock, stream.at += kBlock * stride) {
    const auto seen = static_cast<float>(sweep.tiles_before + tile);
    const auto share = hn::Set(kTag, kBlock / (seen + kBlock));
    const auto weight = hn::Mul(share, hn::Set(kTag, seen));
    const float* const block = stream.at;
    // What comes next is fetched in the order of memory, which is the faster.
    const float* next_tile = block + (kBlock + 2) * stride;
    int64_t next_column = 0;
    for (int64_t at = 0; at < size; at += kLanes) {
      for (int line = 0; line < kBlock * kLanes / kLineFloats; ++line) {
        __builtin_prefetch(next_tile + next_column);
        next_column = next_column + kLineFloats < size ? next_column + kLineFloats : 0;
        next_tile += next_column == 0 ? stride : 0;
      }

      const auto x = Pack<Wide, kBlock>::of([&](int i) HWY_ATTR { return hn::LoadU(kTag, block + i * stride + at); });
      const auto mean = hn::Mul(sum_of(x), hn::Set(kTag, 1.0F / kBlock));
      const auto before = hn::LoadU(kTag, means + at);
      const auto gap = hn::Sub(mean, before);
      hn::Vec<Wide> sums[] = {hn::LoadU(kTag, squares + at), hn::Mul(hn::Mul(gap, weight), gap)};
      for (int i = 0; i < kBlock; ++i) sums[i % 2] = hn::MulAdd(hn::Sub(x[i], mean), hn::Sub(x[i], mean), sums[i % 2]);
      hn::StoreU(hn::MulAdd(gap, share, before), kTag, means + at);
      hn::StoreU(hn::Add(sums[0], sums[1]), kTag, squares + at);
    }
  }
  return tile;
}

void run(const Sweep& sweep) {
  const int64_t size = sweep.tile_size;
  for (int64_t tile = take_moments_in_blocks(sweep); tile < sweep.tiles; ++tile) {
    const float share = 1 / static_cast<float>(sweep.tiles_before + tile + 1);
    int64_t column = 0;
    if (size >= kStripVectors * kLanes) column = run_strips<Wide, kStripVectors>(sweep, column, share);
    if (size - column >= 4 * kLanes) column = run_strips<Wide, 4>(sweep, column, share);
    if (size - column >= 2 * kLanes) column = run_strips<Wide, 2>(sweep, column, share);
    if (size - column >= kLanes) column = run_strips<Wide, 1>(sweep, column, share);
    if (size > column) run_strips<Single, 1>(sweep, column, share);
    for (Stream& stream : sweep.streams) stream.at += stream.tile_stride;
  }
}

}  // namespace

Machine target_machine() { return {kStripVectors * kLanes, run}; }

}  // namespace traind::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind::cpu {

HWY_EXPORT(target_machine);

Machine machine() { return HWY_DYNAMIC_DISPATCH(target_machine)(); }

}  // namespace traind::cpu
#endif
