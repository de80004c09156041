// What mma_cdna.cuh and mma_rdna.cuh share. Their instructions give a lane one column of the result. Both therefore
// multiply the transposes, right by left, so that a lane has neighbouring sums of one row.

// The vectors that builtins take.
template <typename Element, int N>
struct NativeOf {
  typedef Element Type __attribute__((vector_size(sizeof(Element) * N)));
};

template <typename Element, int N>
using Native = typename NativeOf<Element, N>::Type;

constexpr int kLaneRows = 1;
constexpr bool kHasAsyncCopies = false;
constexpr bool kReadsAcrossQuickly = false;

// N neighbours in depth, of one row of a left operand or one column of a right one.
template <int N, bool DepthIsColumns, typename Tile>
DEVICE Native<u32, N / 2> read_depths(const Tile& tile, u32 line, u32 depth) {
  if constexpr (DepthIsColumns) return *reinterpret_cast<const Native<u32, N / 2>*>(tile.at(line, depth));
  Native<u32, N / 2> words;
  UNROLL for (int i = 0; i < N; i += 2) {
    words[i / 2] = tile.at(depth + i, line)->bits | u32(tile.at(depth + i + 1, line)->bits) << 16;
  }
  return words;
}

DEVICE u32 round_pair(float first, float second) {
  return from_float<T>(first).bits | u32(from_float<T>(second).bits) << 16;
}

DEVICE void start_copy(T* to, const T* from, bool wanted) {
  Native<u32, 4> words{};
  if (wanted) words = *reinterpret_cast<const Native<u32, 4>*>(from);
  *reinterpret_cast<Native<u32, 4>*>(to) = words;
}

DEVICE void commit_copies() {}

template <int Pending>
DEVICE void wait_for_copies() {}
