// Integer operations that the photo kernels share. Each works on every 128-bit block of its vectors by itself.
// Highway includes this once for each target, and a target without vectors gets none of it.

#if defined(TRAIND_DATA_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRAIND_DATA_SIMD_INL_H
#undef TRAIND_DATA_SIMD_INL_H
#else
#define TRAIND_DATA_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

#if HWY_TARGET != HWY_SCALAR
HWY_BEFORE_NAMESPACE();
namespace traind::HWY_NAMESPACE::simd {

namespace hn = hwy::HWY_NAMESPACE;

constexpr size_t kBlocks = HWY_TARGET == HWY_AVX2 ? 2 : 1;
constexpr size_t kVectorBytes = 16 * kBlocks;
constexpr hn::FixedTag<uint8_t, kVectorBytes> kU8;
constexpr hn::FixedTag<int16_t, kVectorBytes / 2> kI16;
constexpr hn::FixedTag<int32_t, kVectorBytes / 4> kI32;
constexpr hn::FixedTag<int64_t, kVectorBytes / 8> kI64;
constexpr hn::FixedTag<uint8_t, 16> kBlock;

using U8 = hn::Vec<decltype(kU8)>;
using I16 = hn::Vec<decltype(kI16)>;
using I32 = hn::Vec<decltype(kI32)>;

// `first` and `second` in turn, in all lanes.
HWY_INLINE I16 alternate(int16_t first, int16_t second) {
  const uint32_t both = static_cast<uint16_t>(first) | uint32_t{static_cast<uint16_t>(second)} << 16;
  return hn::BitCast(kI16, hn::Set(kI32, static_cast<int32_t>(both)));
}

// The sum of each two neighbouring products.
HWY_INLINE I32 multiply_pairs(I16 one, I16 other) {
  I32 rest = hn::Zero(kI32);
  const I32 sums = hn::ReorderWidenMulAccumulate(kI32, one, other, hn::Zero(kI32), rest);
  return hn::RearrangeToOddPlusEven(sums, rest);
}

// Both narrow with saturation. A block of the result has that block of `low`, and then that of `high`.
HWY_INLINE I16 pack(I32 low, I32 high) {
#if HWY_TARGET == HWY_AVX2
  return I16{_mm256_packs_epi32(low.raw, high.raw)};
#else
  const hn::Half<decltype(kI16)> half;
  return hn::Combine(kI16, hn::DemoteTo(half, high), hn::DemoteTo(half, low));
#endif
}

HWY_INLINE U8 pack(I16 low, I16 high) {
#if HWY_TARGET == HWY_AVX2
  return U8{_mm256_packus_epi16(low.raw, high.raw)};
#else
  const hn::Half<decltype(kU8)> half;
  return hn::Combine(kU8, hn::DemoteTo(half, high), hn::DemoteTo(half, low));
#endif
}

// Block b comes from address_of(b).
template <typename AddressOf>
HWY_INLINE U8 load_blocks(AddressOf address_of) {
#if HWY_TARGET == HWY_AVX2
  return hn::Combine(kU8, hn::LoadU(kBlock, address_of(1)), hn::LoadU(kBlock, address_of(0)));
#else
  return hn::LoadU(kU8, address_of(0));
#endif
}

// Block b goes to `to + b * step`, in that order.
HWY_INLINE void store_blocks(U8 bytes, uint8_t* to, [[maybe_unused]] size_t step) {
#if HWY_TARGET == HWY_AVX2
  hn::StoreU(hn::LowerHalf(kBlock, bytes), kBlock, to);
  hn::StoreU(hn::UpperHalf(kBlock, bytes), kBlock, to + step);
#else
  hn::StoreU(bytes, kU8, to);
#endif
}

}  // namespace traind::HWY_NAMESPACE::simd
HWY_AFTER_NAMESPACE();
#endif

#endif
