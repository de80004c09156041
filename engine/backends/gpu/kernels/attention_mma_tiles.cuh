// What the attention kernels on matrix instructions share. See mma.cuh. A block owns kOwned tokens of one head, and
// each of its warps kWarpTiles tiles of 16 of those. The other side's tokens stream past them, kStreamed at a time,
// through two stages in shared memory: one is multiplied while the other is filled. Scores never leave the registers.
//
// Needs kHeadSize, kWarps, kWarpTiles, kStreamed and kMaySwizzle; and the sizes `heads`, `head_blocks` and `scale`.
// Every head of every tensor is contiguous, in whole, aligned runs of 8 elements.

constexpr int kThreads = kWarps * kLanes;
constexpr int kOwned = kWarps * kWarpTiles * 16;
constexpr int kHeadTiles = (kHeadSize + 15) / 16;  // A head is padded with zeros.

// Scores are scaled so that their exponential is a power of two, which is one instruction.
constexpr float kLog2OfE = 1.44269504f;

template <int Rows>
using Tile = SharedTile<Rows, kHeadTiles * 16, kMaySwizzle>;

// The first row of one of this warp's tiles, among the block's owned tokens.
DEVICE int owned_row(int tile = 0) { return (threadIdx.x / kLanes * kWarpTiles + tile) * 16; }

// One head of one sample of a tensor.
template <typename Element>
struct Tokens {
  Element* data;
  Index count;
  Index stride;
};

// What a block works on. The blocks of a head are neighbours, so that they find its tokens in the cache.
struct Work {
  DEVICE explicit Work(const Sizes& sizes) {
    sample = blockIdx.x;
    block = take_digit(sample, sizes.head_blocks);
    head = take_digit(sample, sizes.heads);
  }

  // `layout` is the member of Sizes that describes `data`.
  template <typename Element, typename Layout>
  DEVICE Tokens<Element> tokens(Element* data, const Layout& layout) const {
    return {data + sample * layout.sample + head * layout.head, layout.tokens, layout.token};
  }

  Index sample, head, block;
};

// How a block shares out the runs of a tile. A team of neighbouring threads takes a whole row.
constexpr int kTeamSize = kHeadTiles > 2 ? 8 : 4;
constexpr int kTeams = kThreads / kTeamSize;
constexpr int kRowRuns = (kHeadTiles * 2 + kTeamSize - 1) / kTeamSize;  // A thread's, in each of its team's rows.

template <int Rows>
constexpr int kTeamRows = (Rows + kTeams - 1) / kTeams;

DEVICE int team_row(int n) { return threadIdx.x / kTeamSize + n * kTeams; }

template <int Rows>
DEVICE bool has_team_row(int n) {
  return (n + 1) * kTeams <= Rows || team_row(n) < Rows;
}

struct Run {
  // Whether both the tile and the tensor have this run, if the tile starts at token `first`.
  template <typename Element>
  DEVICE bool is_in(const Tokens<Element>& tokens, Index first) const {
    return is_in_tile & (first + row < tokens.count) & (kHeadSize % 16 == 0 || column < kHeadSize);
  }

  template <typename Element>
  DEVICE Index offset(const Tokens<Element>& tokens, Index first) const {
    return (first + row) * tokens.stride + column;
  }

  int n, m;  // It is this thread's run m of its team's row n.
  int row, column;
  bool is_in_tile;
};

template <int Rows, typename Visit>
DEVICE void for_each_run(Visit visit) {
  UNROLL for (int n = 0; n < kTeamRows<Rows>; ++n) {
    UNROLL for (int m = 0; m < kRowRuns; ++m) {
      const int column = (threadIdx.x % kTeamSize + m * kTeamSize) * 8;
      const bool has_column = (m + 1) * kTeamSize <= kHeadTiles * 2 || column < kHeadTiles * 16;
      visit(Run{n, m, team_row(n), column, has_team_row<Rows>(n) && has_column});
    }
  }
}

// A thread's share of Rows tokens, in its registers. Past either end it has zeros.
template <int Rows>
struct HeldRuns {
  DEVICE void load(const Tokens<const T>& tokens, Index first) {
    for_each_run<Rows>([&](const Run& run) {
      runs[run.n][run.m] = fetch<8>(tokens.data, run.offset(tokens, first), run.is_in(tokens, first));
    });
  }

  DEVICE void store(Tile<Rows>& tile) const {
    for_each_run<Rows>([&](const Run& run) {
      Pack<u32, 4> words;  // If a run were copied whole, older compilers for HIP would keep it in memory.
      UNROLL for (int i = 0; i < 4; ++i) words.v[i] = runs[run.n][run.m].words.v[i];
      if (run.is_in_tile) *reinterpret_cast<Pack<u32, 4>*>(tile.at(run.row, run.column)) = words;
    });
  }

  Fetched<T, 8> runs[kTeamRows<Rows>][kRowRuns];
};

// Brings Rows tokens to shared memory. Work that is done between start() and finish() hides their latency. They can be
// read after land_copies().
template <int Rows>
class Copy {
 public:
  DEVICE void start(Tile<Rows>& tile, const Tokens<const T>& tokens, Index first) {
    if constexpr (kHasAsyncCopies) {
      for_each_run<Rows>([&](const Run& run) {
        if (!run.is_in_tile) return;
        copy_async(tile.at(run.row, run.column), tokens.data, run.offset(tokens, first), run.is_in(tokens, first));
      });
    } else {
      held_.load(tokens, first);
    }
  }

  DEVICE void finish(Tile<Rows>& tile) const {
    if constexpr (!kHasAsyncCopies) held_.store(tile);
  }

 private:
  HeldRuns<Rows> held_;
};

DEVICE void land_copies() {
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
}

// A warp's results leave through its rows of a tile, so that they are stored 16 bytes at a time. There must be a
// barrier between these two.
DEVICE void round_into(Tile<kOwned>& tile, int row, const Accumulator (&sums)[kHeadTiles]) {
  UNROLL for (int e = 0; e < kHeadTiles; ++e) store_sums(tile, row, e * 16, sums[e]);
}

DEVICE void store_tokens(const Tile<kOwned>& tile, const Tokens<T>& tokens, Index first) {
  for_each_run<kOwned>([&](const Run& run) {
    if (!run.is_in(tokens, first)) return;
    *reinterpret_cast<Fetched<T, 8>*>(tokens.data + run.offset(tokens, first)) =
        *reinterpret_cast<const Fetched<T, 8>*>(tile.at(run.row, run.column));
  });
}
