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

  HWY_INLINE void stream(float* a) {
    if constexpr (kStep == 1) return x_.store(a);
    if constexpr (kStep > 1) each([&](V x, int64_t at) HWY_ATTR { hn::Stream(x, kTag, a + at); });
  }

  HWY_INLINE void take_sigmoid() {
    constexpr int kGroup = Count < kPackVectors ? Count : kPackVectors;
#pragma GCC unroll 8
    for (int first = 0; first < Count; first += kGroup) {
      const auto result = sigmoid(Pack<Tag, kGroup>::of([&](int i) HWY_ATTR { return x_[first + i]; }));
      for (int i = 0; i < kGroup; ++i) x_.parts[first + i] = result[i];
    }
  }

  HWY_INLINE void call(MapFunction function, const float* a) {
    HWY_ALIGN float values[Count * kStep];
    x_.store(values);
    function(values, values, a, nullptr, Count * kStep);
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
  static constexpr Tag kTag;
  const auto add = [](V x, V a) HWY_ATTR { return hn::Add(x, a); };
  const auto maximum = [](V x, V a) HWY_ATTR { return hn::IfThenElse(hn::Lt(x, a), a, x); };
  const auto gate = [](V x, V a) HWY_ATTR { return hn::IfThenElseZero(hn::Gt(x, hn::Zero(kTag)), a); };
  const auto one_where = [](auto mask) HWY_ATTR { return hn::IfThenElseZero(mask, hn::Set(kTag, 1)); };

  Accumulator<Tag, Count> strip;
  for (;; ++operation) {
    float* const a = bases[operation->a.base] + operation->a.offset;
    const auto second = [&] { return bases[operation->b.base] + operation->b.offset; };
    switch (operation->code) {
      using enum Code;
      case kEnd: return;
      case kLoad: strip.update(a, [](V, V a) HWY_ATTR { return a; }); break;
      case kStore: strip.each([=](V x, int64_t at) HWY_ATTR { hn::StoreU(x, kTag, a + at); }); break;
      case kStream: strip.stream(a); break;
      case kAdd: strip.update(a, add); break;
      case kSubtract: strip.update(a, [](V x, V a) HWY_ATTR { return hn::Sub(x, a); }); break;
      case kSubtractFrom: strip.update(a, [](V x, V a) HWY_ATTR { return hn::Sub(a, x); }); break;
      case kMultiply: strip.update(a, [](V x, V a) HWY_ATTR { return hn::Mul(x, a); }); break;
      case kDivide: strip.update(a, [](V x, V a) HWY_ATTR { return hn::Div(x, a); }); break;
      case kMaximum: strip.update(a, maximum); break;
      case kGreater: strip.update(a, [=](V x, V a) HWY_ATTR { return one_where(hn::Gt(x, a)); }); break;
      case kEqual: strip.update(a, [=](V x, V a) HWY_ATTR { return one_where(hn::Eq(x, a)); }); break;
      case kSqrt: strip.each([](V& x, int64_t) HWY_ATTR { x = hn::Sqrt(x); }); break;
      case kSigmoid: strip.take_sigmoid(); break;
      case kMultiplyAdd: strip.update(a, second(), [](V x, V a, V b) HWY_ATTR { return hn::MulAdd(x, a, b); }); break;
      case kAddProduct: strip.update(a, second(), [](V x, V a, V b) HWY_ATTR { return hn::MulAdd(a, b, x); }); break;
      case kSelect:
        strip.update(a, second(),
                     [](V x, V a, V b) HWY_ATTR { return hn::IfThenElse(hn::Eq(x, hn::Zero(kTag)), b, a); });
        break;
      case kGate: strip.update(a, gate); break;
      case kGatedBy: strip.update(a, [=](V x, V a) HWY_ATTR { return gate(a, x); }); break;
      case kSiluSlope:
        strip.update(a, [](V x, V a) HWY_ATTR { return hn::MulAdd(hn::NegMulAdd(x, x, x), a, x); });
        break;
      case kCall: strip.call(operation->function, a); break;
      case kSumInto: strip.write(a, add); break;
      case kMaxInto: strip.write(a, [=](V x, V a) HWY_ATTR { return maximum(a, x); }); break;
      case kMomentsInto: strip.merge_moments(a, second(), share); break;
      default: __builtin_unreachable();
    }
  }
}

// Runs as many strips of this size as fit in the rest of the tile, and returns where they end.
template <typename Tag, int Count>
HWY_NOINLINE int64_t run_strips(const Sweep& sweep, int64_t column, const float& share) {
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

void run(const Sweep& sweep) {
  const int64_t size = sweep.tile_size;
  for (int64_t tile = 0; tile < sweep.tiles; ++tile) {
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
