// result[i][j] = the sum over k of left[i][k] * right[k][j], for each part. See matrix.cuh.
//
// A block computes a tile of the result over one split of the depth, and a thread keeps kThreadRows by kThreadColumns
// sums in registers. The operands pass through two stages of shared memory: while one slice of the depth is
// multiplied, the next is on its way from global memory, and there is one barrier a slice.
//
// Needs: depth_of(sizes, part); the matrices Left, Right and Result, each with its k...Vector; kLeftDepthIsColumns and
// kRightDepthIsColumns; kTileRows, kTileColumns, kSlice, kThreadRows, kThreadColumns and kResidentBlocks. Its sizes
// are rows, columns, parts, row_tiles, column_tiles, splits, split_depth and result_count.
// With several splits, each writes a result of its own, in fp32.

constexpr int kThreadsDown = kTileRows / kThreadRows;
constexpr int kThreadsAcross = kTileColumns / kThreadColumns;
constexpr int kThreads = kThreadsDown * kThreadsAcross;
constexpr int kWidest = 16 / sizeof(T);  // Elements in a 16-byte access.

// One operand's slice in shared memory, in fp32: kSlice lines of Extent values, of which a thread multiplies Share.
template <int Extent, int Share>
struct alignas(16) Stage {
  // Eight 16-bit elements become two quads. Those go to two planes, 16 banks apart, so that neighbouring threads
  // touch neighbouring quads.
  static constexpr int kPlane = Extent / 2 | 16;
  static constexpr int kPitch = kWidest == 8 ? kPlane + Extent / 2 : Extent;

  // Each 16 bytes of depth skew the lines, which spreads the stores that transpose over all banks.
  static constexpr int kSkew = kWidest == 8 ? 8 : 32 * kWidest / kSlice;

  DEVICE float* at(int k, int i) {
    return values + k * kPitch + k / kWidest * kSkew + (kWidest == 8 ? i / 8 * 4 + i % 4 + i / 4 % 2 * kPlane : i);
  }

  // The position of a thread's nth value. They come in runs of up to 16 bytes of the result.
  DEVICE static int position(u32 thread, int n) {
    constexpr int kRun = Share < kWidest ? Share : kWidest;
    return (n / kRun * (Extent / Share) + thread) * kRun + n % kRun;
  }

  DEVICE void read_share(u32 thread, int k, float (&share)[Share]) {
    UNROLL for (int n = 0; n < Share; n += 4) {
      const Pack<float, 4> quad = read_quad(at(k, position(thread, n)));
      UNROLL for (int i = 0; i < 4; ++i) share[n + i] = quad.v[i];
    }
  }

  float values[kSlice * kPitch + kSlice / kWidest * kSkew];
};

// Carries an operand's slices from global memory, through registers, to a stage. The tile covers Extent of `limit`
// rows or columns of the result. Those past the limit repeat the last, as their sums are never stored.
template <typename Matrix, int Vector, bool DepthIsColumns, int Extent>
class Loader {
 public:
  DEVICE Loader(const Sizes& sizes, Index part, Index first, Index limit) : matrix_{sizes, part} {
    if constexpr (DepthIsColumns) {
      UNROLL for (int n = 0; n < kLoads; ++n) kept_[n] = matrix_.row(minimum(first + row(n), limit - 1));
    } else {
      kept_[0] = matrix_.column(minimum(first + column(), limit - Vector));
    }
  }

  DEVICE void start_loading(const T* __restrict__ data, Index slice, Index end) {
    UNROLL for (int n = 0; n < kLoads; ++n) {
      const Index k = slice + (DepthIsColumns ? column() : row(n));
      const Place place = DepthIsColumns ? kept_[n] + matrix_.column(k) : matrix_.row(k) + kept_[0];
      loaded_[n] = fetch<Vector>(data, place.offset, is_busy() & (k < end) & matrix_.holds(place));
    }
  }

  template <typename Target>
  DEVICE void store(Target& stage) const {
    if (!is_busy()) return;
    UNROLL for (int n = 0; n < kLoads; ++n) {
      if constexpr (DepthIsColumns) {
        float* top = stage.at(column(), row(n));
        UNROLL for (int i = 0; i < Vector; ++i) top[i * Target::kPitch] = loaded_[n][i];
      } else {
        loaded_[n].spread([&](int i) { return stage.at(row(n), column() + i); });
      }
    }
  }

 private:
  static constexpr int kVectors = Extent * kSlice / Vector;
  static constexpr int kLoads = (kVectors + kThreads - 1) / kThreads;
  static constexpr int kVectorsInRow = (DepthIsColumns ? kSlice : Extent) / Vector;
  static_assert(kThreads % kVectorsInRow == 0, "a thread stays in one column");

  DEVICE static bool is_busy() { return kVectors >= kThreads || threadIdx.x < kVectors; }
  DEVICE static int row(int n) { return threadIdx.x / kVectorsInRow + n * (kThreads / kVectorsInRow); }
  DEVICE static int column() { return threadIdx.x % kVectorsInRow * Vector; }

  Matrix matrix_;
  Place kept_[kLoads];  // The shares of the places that are the same in every slice.
  Fetched<T, Vector> loaded_[kLoads];
};

using LeftStage = Stage<kTileRows, kThreadRows>;
using RightStage = Stage<kTileColumns, kThreadColumns>;

// A thread's part of the tile. 32 neighbouring threads form a patch of 4 by 8, which reads the fewest distinct quads.
class Sums {
 public:
  DEVICE void add_products(LeftStage& left, RightStage& right) {
    // Unrolling further would mostly add compile time.
    UNROLL_BY(1) for (int first = 0; first < kSlice; first += 8) {
      UNROLL for (int k = 0; k < 8; ++k) {
        float a[kThreadRows];
        float b[kThreadColumns];
        left.read_share(down(), first + k, a);
        right.read_share(across(), first + k, b);
        UNROLL for (int i = 0; i < kThreadRows; ++i) {
          UNROLL for (int j = 0; j < kThreadColumns; ++j) sums_[i][j] = fmaf(a[i], b[j], sums_[i][j]);
        }
      }
    }
  }

  DEVICE void store(void* data, const Sizes& sizes, Index split, Index part, Index first_row,
                    Index first_column) const {
    const Result matrix{sizes, part};
    UNROLL for (int i = 0; i < kThreadRows; ++i) {
      const Index row = first_row + LeftStage::position(down(), i);
      const Place start = matrix.row(row);
      UNROLL for (int j = 0; j < kThreadColumns; j += kResultVector) {
        const Index column = first_column + RightStage::position(across(), j);
        const Place place = start + matrix.column(column);
        const bool in_range = (row < sizes.rows) & (column < sizes.columns);
        if (!(in_range & matrix.holds(place))) continue;
        if (sizes.splits == 1) {
          write<kResultVector>(static_cast<T*>(data) + place.offset, &sums_[i][j]);
          continue;
        }
        constexpr int kStep = kResultVector < 4 ? kResultVector : 4;
        float* const partial = static_cast<float*>(data) + split * sizes.result_count + place.offset;
        UNROLL for (int n = 0; n < kResultVector; n += kStep) write<kStep>(partial + n, &sums_[i][j + n]);
      }
    }
  }

 private:
  static constexpr int kPatch = kThreadsAcross < 8 ? kThreadsAcross : 8;

  DEVICE static u32 down() { return threadIdx.x / kPatch % kThreadsDown; }
  DEVICE static u32 across() { return threadIdx.x / kPatch / kThreadsDown * kPatch + threadIdx.x % kPatch; }

  float sums_[kThreadRows][kThreadColumns] = {};
};

RESIDENT_KERNEL(kThreads, kResidentBlocks)(const T* __restrict__ left_data, const T* __restrict__ right_data,
                                           void* __restrict__ result, const Sizes sizes) {
  __shared__ LeftStage left_stages[2];
  __shared__ RightStage right_stages[2];

  // Blocks that run together share their rows of the left operand, which is the large one in a convolution.
  Index block = blockIdx.x;
  const Index first_column = take_digit(block, sizes.column_tiles) * kTileColumns;
  const Index part = take_digit(block, sizes.parts);
  const Index first_row = take_digit(block, sizes.row_tiles) * kTileRows;
  const Index split = block;
  const Index begin = split * sizes.split_depth;
  const Index end = minimum(begin + sizes.split_depth, depth_of(sizes, part));

  Loader<Left, kLeftVector, kLeftDepthIsColumns, kTileRows> left(sizes, part, first_row, sizes.rows);
  Loader<Right, kRightVector, kRightDepthIsColumns, kTileColumns> right(sizes, part, first_column, sizes.columns);
  Sums sums;
  int stage = 0;
  // The first round only loads, and the last only multiplies.
  UNROLL_BY(1) for (Index slice = begin;; slice += kSlice, stage ^= 1) {
    left.start_loading(left_data, slice, end);
    right.start_loading(right_data, slice, end);
    if (slice > begin) sums.add_products(left_stages[stage ^ 1], right_stages[stage ^ 1]);
    if (slice >= end) break;
    left.store(left_stages[stage]);
    right.store(right_stages[stage]);
    __syncthreads();
  }
  sums.store(result, sizes, split, part, first_row, first_column);
}
