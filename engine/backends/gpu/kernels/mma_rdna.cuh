// The tiles of mma.cuh on RDNA 3, with 32 lanes: a product is one v_wmma_f32_16x16x16. Needs mma_amd.cuh.

constexpr int kLaneSums = 8;
constexpr int kRun = 8;
constexpr int kRowMasks = 16;

struct Accumulator {
  DEVICE static constexpr int lane_row(int) { return 0; }
  DEVICE static u32 row(int) { return threadIdx.x % 16; }
  DEVICE static u32 column(int n) { return (threadIdx.x & 16) / 2 + n; }

  float v[kLaneSums];
};

// A lane has the whole depth of one row or column, and the two halves of a warp must hold the same.
struct LeftFragment {
  Native<u32, 8> words;
};

using RightFragment = LeftFragment;

template <bool DepthIsColumns, typename Tile>
DEVICE LeftFragment load_line(const Tile& tile, u32 line, u32 depth) {
  const Native<u32, 4> low = read_depths<8, DepthIsColumns>(tile, line, depth);
  const Native<u32, 4> high = read_depths<8, DepthIsColumns>(tile, line, depth + 8);
  return {Native<u32, 8>{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}};
}

template <bool DepthIsColumns, typename Tile>
DEVICE LeftFragment load_left(const Tile& tile, u32 row, u32 depth) {
  return load_line<DepthIsColumns>(tile, row + threadIdx.x % 16, depth);
}

// The instruction deals its results to the two halves in turn. This order of columns makes each half's a run.
template <bool DepthIsColumns, typename Tile>
DEVICE RightFragment load_right(const Tile& tile, u32 column, u32 depth) {
  return load_line<DepthIsColumns>(tile, column + threadIdx.x % 2 * 8 + threadIdx.x % 16 / 2, depth);
}

DEVICE void multiply_add(Accumulator& sums, const LeftFragment& left, const RightFragment& right) {
  Native<float, 8> d;
  UNROLL for (int n = 0; n < kLaneSums; ++n) d[n] = sums.v[n];
  if constexpr (kIsBf16) {
    using Operand = Native<short, 16>;
    d = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(Operand(right.words), Operand(left.words), d);
  } else {
    using Operand = Native<_Float16, 16>;
    d = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(Operand(right.words), Operand(left.words), d);
  }
  UNROLL for (int n = 0; n < kLaneSums; ++n) sums.v[n] = d[n];
}

DEVICE LeftFragment as_left(const Accumulator& sums) {
  LeftFragment left;
  const bool has_high_half = threadIdx.x & 16;
  UNROLL for (int i = 0; i < 4; ++i) {
    const u32 own = round_pair(sums.v[2 * i], sums.v[2 * i + 1]);
    const u32 other = __float_as_uint(shuffle_xor(from_bits(own), 16));
    left.words[i] = has_high_half ? other : own;
    left.words[i + 4] = has_high_half ? own : other;
  }
  return left;
}
