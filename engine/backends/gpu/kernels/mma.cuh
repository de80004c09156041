// A warp's product of two 16 by 16 tiles of T, which is bf16 or f16, with sums in fp32. One of mma_nvidia.cuh,
// mma_cdna.cuh and mma_rdna.cuh comes before this file, and defines:
//
//   Accumulator                          A lane's kLaneSums of the 16 by 16 sums, in v[]. v[n] is at row(n), column(n).
//                                        They come in runs of kRun columns, and lie in kLaneRows rows: lane_row(n).
//   load_left<D>(tile, row, depth)       An operand's fragment, from shared memory. D says whether the depth runs along
//   load_right<D>(tile, column, depth)   the tile's columns. The corner's coordinates are multiples of 16.
//   multiply_add(sums, left, right)      sums[i][j] += the sum over k of left[i][k] * right[k][j].
//   as_left(sums)                        The sums, rounded to T, as a left operand whose depth is their columns.
//   kRowMasks                            The bits of a lane's number that differ among the lanes that share a row.
//   kHasAsyncCopies                      Whether copy_async() returns before its data has come.
//   kReadsAcrossQuickly                  Whether a fragment loads as quickly where D is false.
//
// All lanes of a warp must call these functions together.

// Rows by Columns of T in shared memory. Aligned runs of 8 columns are contiguous, and such runs of 8 neighbouring
// rows are in different banks: by a swizzle if Columns is a power of two, else by padding. Padding takes more
// memory, but fewer registers for addresses.
template <int Rows, int Columns, bool MaySwizzle = true>
struct alignas(16) SharedTile {
  static_assert(Columns % 16 == 0);
  static constexpr bool kIsSwizzled = MaySwizzle && (Columns & (Columns - 1)) == 0;
  static constexpr u32 kPitch = kIsSwizzled ? Columns : Columns + 8;
  static constexpr u32 kRuns = Columns < 64 ? Columns / 8 : 8;  // A row's runs among the 32 banks.

  DEVICE static u32 offset(u32 row, u32 column) {
    return row * kPitch + (kIsSwizzled ? column ^ (row % 8 / (8 / kRuns) * 8) : column);
  }

  DEVICE T* at(u32 row, u32 column) { return values + offset(row, column); }
  DEVICE const T* at(u32 row, u32 column) const { return values + offset(row, column); }

  T values[Rows * kPitch];
};

// Starts to copy 8 elements to shared memory, or zeros unless `wanted`. commit_copies() closes a group of a thread's
// copies, and wait_for_copies<N>() waits for all its groups but the last N. Other threads then need a barrier too.
DEVICE void copy_async(T* to, const T* data, Index offset, bool wanted) {
  start_copy(to, data + (wanted ? offset : 0), wanted);
}

// These combine a value over the lanes that share a row of an Accumulator. Each of those gets the same bits.
DEVICE float row_sum(float x) {
  UNROLL for (int mask = 1; mask < kLanes; mask *= 2) {
    if (kRowMasks & mask) x += shuffle_xor(x, mask);
  }
  return x;
}

DEVICE float row_max(float x) {
  UNROLL for (int mask = 1; mask < kLanes; mask *= 2) {
    if (kRowMasks & mask) x = fmaxf(x, shuffle_xor(x, mask));
  }
  return x;
}

// Rounds the sums to T, and writes them to a tile with their corner at `row` and `column`.
template <typename Tile>
DEVICE void store_sums(Tile& tile, u32 row, u32 column, const Accumulator& sums) {
  UNROLL for (int first = 0; first < kLaneSums; first += kRun) {
    Pack<u32, kRun / 2> run;
    UNROLL for (int i = 0; i < kRun; i += 2) run.v[i / 2] = round_pair(sums.v[first + i], sums.v[first + i + 1]);
    T* const to = tile.at(row + Accumulator::row(first), column + Accumulator::column(first));
    *reinterpret_cast<Pack<u32, kRun / 2>*>(to) = run;
  }
}
