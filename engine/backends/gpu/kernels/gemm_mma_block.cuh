// What a block of the kernel on matrix instructions does: its tiles of the product, with the passes that it carries.
// See gemm_mma.cuh, and fused/pass_code.h for a Pass.
//
// A prologue makes one operand as it is loaded, if kMakesLeft or kMakesRight. An epilogue, if kHasEpilogue, runs over
// each finished tile, which is also stored only if kStoresProduct. If kIsSplit, there is no epilogue, and each split
// writes a result of its own, in fp32.
//
// A step is a tile of rows of one part. No tile has rows of two samples, and there is one sample unless the epilogue
// has results for each. `shares` blocks divide a sample's steps, `rounds` each. That is 1 unless kReduces.

struct NoPass {};

// The loader of an operand whose elements a pass computes. Lines past a limit repeat the last, so that no load
// branches.
template <typename Pass, typename Target>
class PassLoader {
 public:
  DEVICE PassLoader(Pass& pass, Index first, Index limit, Index end)
      : pass_(pass), first_(first), limit_(limit), end_(end) {
    if constexpr (!kDepthIsColumns) pass_.enter(minimum(first + Target::column(), limit - 8) / 8);
  }

  DEVICE void start(Target&, Index slice) {
    if (!Target::is_busy() || slice >= end_) return;
    if constexpr (kDepthIsColumns) pass_.enter(minimum(slice + Target::column(), end_ - 8) / 8);
    UNROLL for (int n = 0; n < Target::kRuns; ++n) pass_.load(loaded_[n], row(slice, n));
  }

  DEVICE void finish(Target& stage, Index slice) {
    if (!Target::is_busy() || slice >= end_) return;
    Run runs[Target::kRuns];
    UNROLL for (int n = 0; n < Target::kRuns; ++n) {
      const Run made = __builtin_bit_cast(Run, pass_.compute(loaded_[n], row(slice, n)));
      const bool exists = slice + (kDepthIsColumns ? Target::column() : Target::row(n)) < end_;
      UNROLL for (int i = 0; i < 4; ++i) runs[n].words.v[i] = exists ? made.words.v[i] : 0;
    }
    stage.store(runs);
  }

 private:
  static constexpr bool kDepthIsColumns = Target::kDepthIsColumns;

  DEVICE Index row(Index slice, int n) const {
    return kDepthIsColumns ? minimum(first_ + Target::row(n), limit_ - 1) : minimum(slice + Target::row(n), end_ - 1);
  }

  Pass& pass_;
  Index first_;
  Index limit_;
  Index end_;
  typename Pass::Row loaded_[Target::kRuns];
};

template <bool IsMade, typename Matrix, int Vector, typename Target, typename Pass>
DEVICE auto loader_for(Pass& prologue, const T* data, const Sizes& sizes, Index part, Index first, Index limit,
                       Index end) {
  if constexpr (IsMade) {
    return PassLoader<Pass, Target>(prologue, first, limit, end);
  } else {
    return Loader<Matrix, Vector, Target>(data, sizes, part, first, limit, end);
  }
}

// Each thread keeps one vector of columns, and walks down the rows before `limit`. A batch's loads all come first.
template <typename Pass>
DEVICE void run_epilogue(Pass& pass, const ResultTile& tile, T* result, const Sizes& sizes, const Corner& corner,
                         Index sample, Index limit) {
  using Piece = Fetched<T, Pass::kWidth>;
  constexpr int kAcross = kTileColumns / Pass::kWidth;
  constexpr int kDown = kThreads / kAcross;
  const int column = threadIdx.x % kAcross * Pass::kWidth;
  if (corner.column + column >= sizes.columns) return;
  const Result matrix{sizes, corner.part};
  const Place across = matrix.column(corner.column + column);
  const Index earlier_rows = sample * Index(pass.sizes.rows);
  pass.enter((sample * sizes.columns + corner.column + column) / Pass::kWidth);

  UNROLL_BY(1) for (int first = threadIdx.x / kAcross; first < kTileRows; first += Pass::kBatch * kDown) {
    typename Pass::Row rows[Pass::kBatch];
    Index offsets[Pass::kBatch];  // Negative where there is no such row.
    UNROLL for (int b = 0; b < Pass::kBatch; ++b) {
      const int row = first + b * kDown;
      const Place place = matrix.row(corner.row + row) + across;
      offsets[b] = (row < kTileRows) & (corner.row + row < limit) & matrix.holds(place) ? place.offset : -1;
      if (offsets[b] >= 0) pass.load(rows[b], offsets[b] / sizes.channels - earlier_rows);
    }
    UNROLL for (int b = 0; b < Pass::kBatch; ++b) {
      if (offsets[b] < 0) continue;
      const Piece piece = *reinterpret_cast<const Piece*>(tile.at(first + b * kDown, column));
      if constexpr (kStoresProduct) *reinterpret_cast<Piece*>(result + offsets[b]) = piece;
      rows[b].held = __builtin_bit_cast(decltype(rows[b].held), piece);
      pass.compute(rows[b], offsets[b] / sizes.channels - earlier_rows);
    }
  }
}

// The workspace takes the splits' sums, or the totals of the blocks' reductions.
template <typename Prologue, typename Epilogue>
DEVICE void run_block(const T* left_data, const T* right_data, T* result, float* workspace, const Sizes& sizes,
                      Prologue& prologue, Epilogue& epilogue) {
  __shared__ union {
    Slice ring[kStages];
    ResultTile tile;
    float scratch[kScratchFloats];
  } shared;

  // Blocks that run together share their rows of the left operand, which is the large one in a convolution.
  Index block = blockIdx.x;
  const Index column_tile = take_digit(block, sizes.column_tiles);
  const Index share = take_digit(block, sizes.shares);
  const Index sample = kIsSplit ? 0 : block;
  const Index split = kIsSplit ? block : 0;
  const Index limit = (sample + 1) * sizes.sample_rows;
  const Index begin = split * sizes.split_depth;
  const Index first_step = kReduces ? share * sizes.rounds : share;
  const Index rounds = kReduces ? minimum(sizes.rounds, sizes.steps - first_step) : 1;
  if constexpr (kReduces) epilogue.clear();

  UNROLL_BY(1) for (Index round = 0; round < rounds; ++round) {
    Index step = first_step + round;
    Corner corner;
    corner.part = take_digit(step, sizes.parts);
    corner.row = sample * sizes.sample_rows + step * kTileRows;
    corner.column = column_tile * kTileColumns;
    const Index end = minimum(begin + sizes.split_depth, depth_of(sizes, corner.part));

    auto left = loader_for<kMakesLeft, Left, kLeftVector, LeftStage>(prologue, left_data, sizes, corner.part,
                                                                     corner.row, limit, end);
    auto right = loader_for<kMakesRight, Right, kRightVector, RightStage>(prologue, right_data, sizes, corner.part,
                                                                          corner.column, sizes.columns, end);
    Sums sums;
    multiply(sums, shared.ring, left, right, begin, end);
    if constexpr (kIsSplit) {
      sums.store_in_fp32(workspace + split * sizes.result_count, sizes, corner);
    } else {
      __syncthreads();
      sums.round_into(shared.tile);
      __syncthreads();
      if constexpr (kHasEpilogue) {
        run_epilogue(epilogue, shared.tile, result, sizes, corner, sample, limit);
      } else {
        store_tile(shared.tile, result, sizes, corner);
      }
      if constexpr (kReduces) __syncthreads();
    }
  }

  if constexpr (kReduces) {
    using Position = typename Epilogue::Position;
    constexpr u32 kAcross = kTileColumns / Epilogue::kWidth;
    const Index column = column_tile * kTileColumns;
    const fused::Down<kThreads, Position> team{kAcross, kThreads / kAcross, Position(sample * sizes.columns + column),
                                               u32(minimum<Index>(kTileColumns, sizes.columns - column))};
    fused::finish(epilogue, team, shared.scratch, sample * sizes.column_tiles.value + column_tile, share, workspace);
  }
}
