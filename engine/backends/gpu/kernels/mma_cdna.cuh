// The tiles of mma.cuh on CDNA, with 64 lanes: a product is one v_mfma_f32_16x16x16. Needs mma_amd.cuh.

constexpr int kLaneSums = 4;
constexpr int kRun = 4;
constexpr int kRowMasks = 16 | 32;

struct Accumulator {
  DEVICE static constexpr int lane_row(int) { return 0; }
  DEVICE static u32 row(int) { return threadIdx.x % 16; }
  DEVICE static u32 column(int n) { return threadIdx.x % 64 / 16 * 4 + n; }

  float v[kLaneSums];
};

// A lane has 4 depths of one row or column.
struct LeftFragment {
  Native<u32, 2> words;
};

using RightFragment = LeftFragment;

template <bool DepthIsColumns, typename Tile>
DEVICE LeftFragment load_left(const Tile& tile, u32 row, u32 depth) {
  return {read_depths<4, DepthIsColumns>(tile, row + threadIdx.x % 16, depth + threadIdx.x % 64 / 16 * 4)};
}

template <bool DepthIsColumns, typename Tile>
DEVICE RightFragment load_right(const Tile& tile, u32 column, u32 depth) {
  return load_left<DepthIsColumns>(tile, column, depth);
}

DEVICE void multiply_add(Accumulator& sums, const LeftFragment& left, const RightFragment& right) {
  Native<float, 4> d{sums.v[0], sums.v[1], sums.v[2], sums.v[3]};
  if constexpr (kIsBf16) {
    using Operand = Native<short, 4>;
    d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(Operand(right.words), Operand(left.words), d, 0, 0, 0);
  } else {
    using Operand = Native<_Float16, 4>;
    d = __builtin_amdgcn_mfma_f32_16x16x16f16(Operand(right.words), Operand(left.words), d, 0, 0, 0);
  }
  UNROLL for (int n = 0; n < kLaneSums; ++n) sums.v[n] = d[n];
}

DEVICE LeftFragment as_left(const Accumulator& sums) {
  return {Native<u32, 2>{round_pair(sums.v[0], sums.v[1]), round_pair(sums.v[2], sums.v[3])}};
}
