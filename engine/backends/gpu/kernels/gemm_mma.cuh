// The product of gemm.cuh on matrix instructions, for gemm_mma_block.cuh. See matrix.cuh and mma.cuh.
//
// A block computes a tile of the result, and each of its warps a part of that tile. The operands pass through a ring of
// kStages slices in shared memory: while one is multiplied, the next ones are on their way, and there is one barrier a
// slice. The result leaves through the same memory, so that it is stored in whole rows.
//
// Needs what gemm.cuh does, with kWarpsDown, kWarpsAcross and kStages in place of its kThread... constants.

constexpr int kThreads = kWarpsDown * kWarpsAcross * kLanes;
constexpr int kTilesDown = kTileRows / kWarpsDown / 16;  // A warp's tiles of 16 by 16.
constexpr int kTilesAcross = kTileColumns / kWarpsAcross / 16;

using Run = Fetched<T, 8>;

// RDNA's fragments are twice as large as the others'. A lane then has no registers for those of a whole slice, or for
// the many addresses of a swizzled tile.
constexpr bool kHasLargeFragments = sizeof(LeftFragment) > 16;
constexpr int kDepthsAtOnce = kHasLargeFragments ? 1 : kSlice / 16;

// One operand's slice in shared memory: kSlice of the depth, for Extent rows or columns of the result. A thread brings
// kRuns runs of it, which lie along the operand's rows and all start in the same column.
template <bool DepthIsColumns, int Extent>
class Stage {
  // Where fragments are slow to read across a tile, a thread transposes two rows as it stores them.
  static constexpr bool kTransposes = !DepthIsColumns && !kReadsAcrossQuickly;
  static constexpr int kBand = kTransposes ? 2 : 1;
  static constexpr int kRunsInRow = (DepthIsColumns ? kSlice : Extent) / 8;
  static constexpr int kBands = Extent * kSlice / 8 / kBand;
  static_assert(kThreads % kRunsInRow == 0, "a thread stays in one column");

 public:
  static constexpr bool kDepthIsColumns = DepthIsColumns;                     // In the operand.
  static constexpr bool kHoldsDepthInRows = !DepthIsColumns && !kTransposes;  // In shared memory.
  static constexpr int kRuns = (kBands + kThreads - 1) / kThreads * kBand;

  DEVICE static bool is_busy() { return kBands >= kThreads || threadIdx.x < kBands; }
  DEVICE static int column() { return threadIdx.x % kRunsInRow * 8; }
  DEVICE static int row(int n) {
    return (threadIdx.x / kRunsInRow + n / kBand * (kThreads / kRunsInRow)) * kBand + n % kBand;
  }

  DEVICE T* at(u32 row, u32 column) { return tile_.at(shuffled(row), column); }
  DEVICE const T* at(u32 row, u32 column) const { return tile_.at(shuffled(row), column); }

  DEVICE void store(const Run (&runs)[kRuns]) {
    UNROLL for (int n = 0; n < kRuns; n += kBand) {
      if constexpr (kTransposes) {
        UNROLL for (int i = 0; i < 8; ++i) {
          const u32 first = runs[n].words.v[i / 2];
          const u32 second = runs[n + 1].words.v[i / 2];
          *reinterpret_cast<u32*>(at(column() + i, row(n))) =
              i % 2 == 0 ? (first & 0xffff) | second << 16 : first >> 16 | (second & 0xffff0000);
        }
      } else {
        *reinterpret_cast<Run*>(at(row(n), column())) = runs[n];
      }
    }
  }

 private:
  // Neighbouring threads transpose into rows that are 8 apart. This order puts those in different banks.
  DEVICE static u32 shuffled(u32 row) { return kTransposes ? row ^ row / 8 % 8 : row; }

  SharedTile<kHoldsDepthInRows ? kSlice : Extent, kHoldsDepthInRows ? Extent : kSlice, !kHasLargeFragments> tile_;
};

using LeftStage = Stage<kLeftDepthIsColumns, kTileRows>;
using RightStage = Stage<kRightDepthIsColumns, kTileColumns>;
using ResultTile = SharedTile<kTileRows, kTileColumns>;

struct Slice {
  LeftStage left;
  RightStage right;
};

// Carries a matrix's slices to a stage. The tile starts at `first` of `limit` rows or columns of the result. Those past
// the limit repeat the last, as their sums are never stored. The depth from `end` on reads as zero.
//
// multiply() takes any loader with this one's start() and finish().
template <typename Matrix, int Vector, typename Target>
class Loader {
 public:
  DEVICE Loader(const T* data, const Sizes& sizes, Index part, Index first, Index limit, Index end)
      : data_(data), matrix_{sizes, part}, end_(end) {
    UNROLL for (int n = 0; n < kKept; ++n) {
      kept_[n] = kDepthIsColumns ? matrix_.row(minimum(first + Target::row(n), limit - 1))
                                 : matrix_.column(minimum(first + Target::column() + n, limit - Vector));
    }
  }

  // Asks for the slice that starts at this depth, which may be past the end.
  DEVICE void start(Target& stage, Index slice) {
    if (!Target::is_busy() || (!kIsAsync && slice >= end_)) return;
    UNROLL for (int n = 0; n < Target::kRuns; ++n) {
      UNROLL for (int piece = 0; piece < kPieces; ++piece) {
        const Index k = slice + (kDepthIsColumns ? Target::column() + piece : Target::row(n));
        const Place place = kDepthIsColumns ? kept_[n] + matrix_.column(k) : matrix_.row(k) + kept_[piece];
        const bool exists = (k < end_) & matrix_.holds(place);
        if constexpr (kIsAsync) {
          copy_async(stage.at(Target::row(n), Target::column()), data_, place.offset, exists);
        } else {
          loaded_[n][piece] = fetch<Vector>(data_, place.offset, exists);
        }
      }
    }
  }

  // Stores what start() left in registers.
  DEVICE void finish(Target& stage, Index slice) const {
    if (kIsAsync || !Target::is_busy() || slice >= end_) return;
    Run runs[Target::kRuns];
    UNROLL for (int n = 0; n < Target::kRuns; ++n) {
      if constexpr (Vector == 8) {
        runs[n] = loaded_[n][0];
      } else {
        UNROLL for (int i = 0; i < 8; i += 2) {
          runs[n].words.v[i / 2] = loaded_[n][i].element(0).bits | u32(loaded_[n][i + 1].element(0).bits) << 16;
        }
      }
    }
    stage.store(runs);
  }

 private:
  static_assert(Vector == 8 || Vector == 1);
  static constexpr bool kDepthIsColumns = Target::kDepthIsColumns;
  static constexpr bool kIsAsync = kHasAsyncCopies && Vector == 8;
  static constexpr int kPieces = 8 / Vector;  // The accesses that a run takes.
  static constexpr int kKept = kDepthIsColumns ? Target::kRuns : kPieces;

  const T* data_;
  Matrix matrix_;
  Index end_;
  Place kept_[kKept];  // The shares of the places that are the same in every slice.
  Fetched<T, Vector> loaded_[Target::kRuns][kPieces] = {};
};

// The block's tile of the result.
struct Corner {
  Index part;
  Index row;
  Index column;
};

// A warp's part of the tile.
class Sums {
 public:
  DEVICE void add_products(const Slice& slice) {
    UNROLL_BY(kDepthsAtOnce) for (int depth = 0; depth < kSlice; depth += 16) {
      RightFragment right[kTilesAcross];
      UNROLL for (int j = 0; j < kTilesAcross; ++j) {
        right[j] = load_right<!RightStage::kHoldsDepthInRows>(slice.right, column(j), depth);
      }
      UNROLL for (int i = 0; i < kTilesDown; ++i) {
        const LeftFragment left = load_left<!LeftStage::kHoldsDepthInRows>(slice.left, row(i), depth);
        UNROLL for (int j = 0; j < kTilesAcross; ++j) multiply_add(sums_[i][j], left, right[j]);
      }
    }
  }

  DEVICE void round_into(ResultTile& tile) const {
    UNROLL for (int i = 0; i < kTilesDown; ++i) {
      UNROLL for (int j = 0; j < kTilesAcross; ++j) store_sums(tile, row(i), column(j), sums_[i][j]);
    }
  }

  // A split's sums go straight from the registers, as the lanes of a row write at least 32 bytes side by side.
  DEVICE void store_in_fp32(float* data, const Sizes& sizes, const Corner& corner) const {
    constexpr int kStep = kResultVector == 1 ? 1 : kRun < 4 ? kRun : 4;
    const Result matrix{sizes, corner.part};
    const Index first_column = corner.column + column(0) + Accumulator::column(0);
    UNROLL for (int i = 0; i < kTilesDown; ++i) {
      UNROLL for (int lane_row = 0; lane_row < kLaneRows; ++lane_row) {
        const Index at_row = corner.row + row(i) + Accumulator::row(lane_row * kRun);
        const Place place = matrix.row(at_row) + matrix.column(first_column);
        if (!((at_row < sizes.rows) & matrix.holds(place))) continue;
        float* const line = data + place.offset;  // A result's columns are contiguous.
        UNROLL for (int j = 0; j < kTilesAcross; ++j) {
          UNROLL for (int n = 0; n < kLaneSums; n += kStep) {
            const int across = j * 16 + Accumulator::column(n) - Accumulator::column(0);
            if (Accumulator::lane_row(n) == lane_row && across < sizes.columns - first_column) {
              write<kStep>(line + across, &sums_[i][j].v[n]);
            }
          }
        }
      }
    }
  }

 private:
  DEVICE static u32 row(int i) { return (threadIdx.x / kLanes / kWarpsAcross * kTilesDown + i) * 16; }
  DEVICE static u32 column(int j) { return (threadIdx.x / kLanes % kWarpsAcross * kTilesAcross + j) * 16; }

  Accumulator sums_[kTilesDown][kTilesAcross] = {};
};

// Each thread keeps one vector of columns, and walks down the rows.
DEVICE void store_tile(const ResultTile& tile, T* data, const Sizes& sizes, const Corner& corner) {
  using Piece = Fetched<T, kResultVector>;
  constexpr int kThreadsAcross = kTileColumns / kResultVector;
  const Result matrix{sizes, corner.part};
  const int column = threadIdx.x % kThreadsAcross * kResultVector;
  if (corner.column + column >= sizes.columns) return;
  const Place across = matrix.column(corner.column + column);
  UNROLL_BY(4) for (int first = 0; first < kTileRows; first += kThreads / kThreadsAcross) {
    const int row = first + threadIdx.x / kThreadsAcross;
    const Place place = matrix.row(corner.row + row) + across;
    if ((row < kTileRows) & (corner.row + row < sizes.rows) & matrix.holds(place)) {
      *reinterpret_cast<Piece*>(data + place.offset) = *reinterpret_cast<const Piece*>(tile.at(row, column));
    }
  }
}

// Adds the products over the depth from `begin` to `end`. The ring must be free, and is so again after a barrier.
template <typename OfLeft, typename OfRight>
DEVICE void multiply(Sums& sums, Slice (&ring)[kStages], OfLeft& left, OfRight& right, Index begin, Index end) {
  UNROLL_BY(1) for (int stage = 0; stage < kStages - 1; ++stage) {
    const Index slice = begin + stage * kSlice;
    left.start(ring[stage].left, slice);
    right.start(ring[stage].right, slice);
    commit_copies();
    left.finish(ring[stage].left, slice);
    right.finish(ring[stage].right, slice);
  }

  int full = 0;
  int empty = kStages - 1;
  UNROLL_BY(1) for (Index slice = begin; slice < end; slice += kSlice) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    const Index ahead = slice + (kStages - 1) * kSlice;
    left.start(ring[empty].left, ahead);
    right.start(ring[empty].right, ahead);
    commit_copies();
    sums.add_products(ring[full]);
    left.finish(ring[empty].left, ahead);
    right.finish(ring[empty].right, ahead);
    empty = full;
    full = full == kStages - 1 ? 0 : full + 1;
  }
  wait_for_copies<0>();  // The copies past the end write zeros.
}
