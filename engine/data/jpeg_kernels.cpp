#include "engine/data/jpeg_kernels.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/data/jpeg_kernels.cpp"
#include <hwy/foreach_target.h>  // Must come before the other headers of Highway.

#include <hwy/highway.h>

#include "engine/data/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace traind::HWY_NAMESPACE {
namespace {

bool has_vectors() { return HWY_TARGET != HWY_SCALAR; }

#if HWY_TARGET == HWY_SCALAR

[[noreturn]] void fail_without_vectors() { fail(ErrorCode::kInternal, "the JPEG kernels need vector instructions"); }

void transform_pairs(BlockPair* /*pairs*/, std::span<const PairOutput> /*outputs*/) { fail_without_vectors(); }

void to_rgb(const PlanarRow& /*row*/, int64_t /*left*/, int64_t /*right*/, int16_t* /*scratch*/, uint8_t* /*rgb*/) {
  fail_without_vectors();
}

#else

using namespace simd;

// Four lines of a block for each of the eight points of a transform, which are interleaved in pairs.
struct Points {
  I16 of_0_4;
  I16 of_2_6;
  I16 of_1_3;
  I16 of_5_7;
};

// The transform of Loeffler, Ligtenberg and Moschytz with constants of 13 bits, multiplied out. Its steps are exact
// until the last shift, so this form has the same result.
template <int Shift>
HWY_INLINE std::array<I32, 8> transform(const Points& in, int32_t offset) {
  const auto times = [](I16 pairs, int16_t first, int16_t second)
                         HWY_ATTR { return multiply_pairs(pairs, alternate(first, second)); };
  const I32 start = hn::Set(kI32, (offset << Shift) + (1 << (Shift - 1)));
  const I32 sum = hn::Add(start, times(in.of_0_4, 8192, 8192));
  const I32 difference = hn::Add(start, times(in.of_0_4, 8192, -8192));
  const I32 outer = times(in.of_2_6, 10703, 4433);
  const I32 inner = times(in.of_2_6, 4433, -10704);
  std::array<I32, 8> out;
  const auto finish = [&](int index, I32 even, I32 odd) HWY_ATTR {
    out[index] = hn::ShiftRight<Shift>(hn::Add(even, odd));
    out[7 - index] = hn::ShiftRight<Shift>(hn::Sub(even, odd));
  };
  finish(0, hn::Add(sum, outer), hn::Add(times(in.of_1_3, 11363, 9633), times(in.of_5_7, 6437, 2260)));
  finish(3, hn::Sub(sum, outer), hn::Add(times(in.of_1_3, 2260, -6436), times(in.of_5_7, 9633, -11363)));
  finish(1, hn::Add(difference, inner), hn::Add(times(in.of_1_3, 9633, -2259), times(in.of_5_7, -11362, -6436)));
  finish(2, hn::Sub(difference, inner), hn::Add(times(in.of_1_3, 6437, -11362), times(in.of_5_7, 2261, 9633)));
  return out;
}

// Turns four rows of a block into the points of a transform along those rows.
HWY_INLINE Points points_of(const I16* rows) {
  alignas(16) static constexpr uint8_t kInPairs[]{0, 1, 8, 9, 4, 5, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  const U8 in_pairs = hn::LoadDup128(kU8, kInPairs);
  const auto row = [&](int index) HWY_ATTR {
    return hn::BitCast(kI32, hn::TableLookupBytes(hn::BitCast(kU8, rows[index]), in_pairs));
  };
  const auto even_top = hn::BitCast(kI64, hn::InterleaveLower(kI32, row(0), row(1)));
  const auto odd_top = hn::BitCast(kI64, hn::InterleaveUpper(kI32, row(0), row(1)));
  const auto even_bottom = hn::BitCast(kI64, hn::InterleaveLower(kI32, row(2), row(3)));
  const auto odd_bottom = hn::BitCast(kI64, hn::InterleaveUpper(kI32, row(2), row(3)));
  return {hn::BitCast(kI16, hn::InterleaveLower(kI64, even_top, even_bottom)),
          hn::BitCast(kI16, hn::InterleaveUpper(kI64, even_top, even_bottom)),
          hn::BitCast(kI16, hn::InterleaveLower(kI64, odd_top, odd_bottom)),
          hn::BitCast(kI16, hn::InterleaveUpper(kI64, odd_top, odd_bottom))};
}

// Takes each of eight columns of four rows, and stores the rows.
HWY_INLINE void store_rows(const std::array<I32, 8>& columns, uint8_t* to, int64_t pitch) {
  alignas(16) static constexpr uint8_t kTransposed[]{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const auto quarter = [&](const I32* four) HWY_ATTR {
    const U8 bytes = pack(pack(four[0], four[1]), pack(four[2], four[3]));
    return hn::BitCast(kI32, hn::TableLookupBytes(bytes, hn::LoadDup128(kU8, kTransposed)));
  };
  const I32 left = quarter(&columns[0]);
  const I32 right = quarter(&columns[4]);
  const auto store_two = [&](I32 rows, uint8_t* first) HWY_ATTR {
#if HWY_TARGET == HWY_AVX2
    store_blocks(U8{_mm256_permute4x64_epi64(rows.raw, _MM_SHUFFLE(3, 1, 2, 0))}, first, pitch);
#else
    const hn::Half<decltype(kU8)> half;
    hn::StoreU(hn::LowerHalf(half, hn::BitCast(kU8, rows)), half, first);
    hn::StoreU(hn::UpperHalf(half, hn::BitCast(kU8, rows)), half, first + pitch);
#endif
  };
  store_two(hn::InterleaveLower(kI32, left, right), to);
  store_two(hn::InterleaveUpper(kI32, left, right), to + 2 * pitch);
}

// One block for each block of a vector. The first pass keeps two bits of fraction, and the second adds the mid-grey.
HWY_INLINE void transform_blocks(int16_t* values, const int16_t* quantisers, uint8_t* samples, int64_t pitch) {
  const auto take = [&](int row, int column) HWY_ATTR {
    const int place = BlockPair::place_of(row, column);
    const I16 coefficients = hn::Load(kI16, values + place);
    hn::Store(hn::Zero(kI16), kI16, values + place);
    return hn::Mul(coefficients, hn::Load(kI16, quantisers + place));
  };
  const std::array left = transform<11>({take(0, 0), take(2, 0), take(1, 0), take(5, 0)}, 0);
  const std::array right = transform<11>({take(0, 4), take(2, 4), take(1, 4), take(5, 4)}, 0);
  std::array<I16, 8> rows;
  for (size_t row = 0; row < rows.size(); ++row) rows[row] = pack(left[row], right[row]);
  store_rows(transform<18>(points_of(&rows[0]), 128), samples, pitch);
  store_rows(transform<18>(points_of(&rows[4]), 128), samples + 4 * pitch, pitch);
}

void transform_pairs(BlockPair* pairs, std::span<const PairOutput> outputs) {
  for (const PairOutput& output : outputs) {
    for (size_t block = 0; block < 2; block += kBlocks) {
      transform_blocks(pairs->values + block * BlockPair::kRight, output.quantisers->values, output.samples + 8 * block,
                       output.pitch);
    }
    ++pairs;
  }
}

// A vector's worth of bytes, as the values of the even pixels and those of the odd ones.
struct Alternating {
  I16 even;
  I16 odd;
};

HWY_INLINE Alternating load_alternating(const uint8_t* bytes) {
  const hn::RebindToUnsigned<decltype(kI16)> words;
  const auto both = hn::BitCast(words, hn::LoadU(kU8, bytes));
  return {hn::BitCast(kI16, hn::And(both, hn::Set(words, 0xff))), hn::BitCast(kI16, hn::ShiftRight<8>(both))};
}

// JFIF's conversion with constants of 16 bits, of which whole multiples are added apart. The chroma is centred on 0.
HWY_INLINE void store_rgb(const Alternating& luma, const Alternating& blue, const Alternating& red, uint8_t* rgb) {
  const auto colours = [](I16 y, I16 cb, I16 cr) HWY_ATTR {
    const auto to_green = [](I16 pairs) HWY_ATTR {
      return hn::ShiftRight<15>(hn::Add(multiply_pairs(pairs, alternate(-11277, 9367)), hn::Set(kI32, 1 << 14)));
    };
    const I16 green = pack(to_green(hn::InterleaveLower(kI16, cb, cr)), to_green(hn::InterleaveUpper(kI16, cb, cr)));
    return std::array{hn::Add(hn::Add(y, cr), hn::MulFixedPoint15(cr, hn::Set(kI16, 13173))),
                      hn::Add(hn::Sub(y, cr), green),
                      hn::Add(hn::Add(y, hn::Add(cb, cb)), hn::MulFixedPoint15(cb, hn::Set(kI16, -7471)))};
  };
  alignas(16) static constexpr uint8_t kInTurn[]{0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15};
  const std::array even = colours(luma.even, blue.even, red.even);
  const std::array odd = colours(luma.odd, blue.odd, red.odd);
  const auto channel = [&](int index) HWY_ATTR {
    return hn::TableLookupBytes(pack(even[index], odd[index]), hn::LoadDup128(kU8, kInTurn));
  };
  hn::StoreInterleaved3(channel(0), channel(1), channel(2), kU8, rgb);
}

// Three parts of the near row and one of the far row, centred on 0, for the samples from `first - 1` to `last + 1`.
// The samples at the plane's ends stand in for those beyond them.
void blend_rows(const ChromaRows& rows, int64_t first, int64_t last, int64_t samples, int16_t* sums) {
  const hn::Rebind<uint8_t, decltype(kI16)> bytes;
  const int64_t begin = std::max<int64_t>(first - 1, 0);
  for (int64_t x = begin; x <= last + 1; x += hn::Lanes(kI16)) {
    const I16 near = hn::PromoteTo(kI16, hn::LoadU(bytes, rows.near + x));
    const I16 far = hn::PromoteTo(kI16, hn::LoadU(bytes, rows.far + x));
    const I16 sum = hn::Add(hn::Add(near, near), hn::Add(near, far));
    hn::StoreU(hn::Sub(sum, hn::Set(kI16, 4 * 128)), kI16, sums + (x - first + 1));
  }
  if (first == 0) sums[0] = sums[1];
  if (last == samples - 1) sums[last - first + 2] = sums[last - first + 1];
}

void to_rgb(const PlanarRow& planar, int64_t left, int64_t right, int16_t* scratch, uint8_t* rgb) {
  const PlanarRow row = planar;  // A copy cannot alias the bytes that are written.
  if (row.planes == Image::Planes::k444) {
    const auto centred = [](const uint8_t* bytes) HWY_ATTR {
      const Alternating chroma = load_alternating(bytes);
      return Alternating{hn::Sub(chroma.even, hn::Set(kI16, 128)), hn::Sub(chroma.odd, hn::Set(kI16, 128))};
    };
    for (int64_t x = left; x < right; x += kVectorBytes, rgb += 3 * kVectorBytes) {
      store_rgb(load_alternating(row.luma + x), centred(row.blue.near + x), centred(row.red.near + x), rgb);
    }
    return;
  }

  int16_t* blue = scratch;
  int16_t* red = scratch + (right - left) / 2 + kColourSlack;
  blend_rows(row.blue, left / 2, (right - 1) / 2, (row.width + 1) / 2, blue);
  blend_rows(row.red, left / 2, (right - 1) / 2, (row.width + 1) / 2, red);
  // A triangle filter. libjpeg rounds even and odd pixels differently, so that the rounding has no bias.
  const I16 even_bias = hn::Set(kI16, row.planes == Image::Planes::k420 ? 8 : 4);
  const I16 odd_bias = hn::Set(kI16, row.planes == Image::Planes::k420 ? 7 : 8);
  const auto upsampled = [&](const int16_t* sums) HWY_ATTR {
    const I16 own = hn::Mul(hn::LoadU(kI16, sums + 1), hn::Set(kI16, 3));
    return Alternating{hn::ShiftRight<4>(hn::Add(hn::Add(hn::LoadU(kI16, sums), even_bias), own)),
                       hn::ShiftRight<4>(hn::Add(hn::Add(hn::LoadU(kI16, sums + 2), odd_bias), own))};
  };
  for (int64_t x = 0; x < right - left; x += kVectorBytes) {
    store_rgb(load_alternating(row.luma + left + x), upsampled(blue + x / 2), upsampled(red + x / 2), rgb + 3 * x);
  }
}

#endif

}  // namespace
}  // namespace traind::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind {

HWY_EXPORT(has_vectors);
HWY_EXPORT(transform_pairs);
HWY_EXPORT(to_rgb);

bool has_jpeg_kernels() { return HWY_DYNAMIC_DISPATCH(has_vectors)(); }

void inverse_dct(BlockPair* pairs, std::span<const PairOutput> outputs) {
  HWY_DYNAMIC_DISPATCH(transform_pairs)(pairs, outputs);
}

void convert_row(const PlanarRow& row, int64_t left, int64_t right, int16_t* scratch, uint8_t* rgb) {
  HWY_DYNAMIC_DISPATCH(to_rgb)(row, left, right, scratch, rgb);
}

}  // namespace traind
#endif
