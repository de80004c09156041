// What the attention kernels share. A block owns kOwned tokens of one head, and streams the other side's tokens past
// them, kStreamed at a time. Only that tile of the score matrix ever exists. Vectors pass through shared memory in
// chunks, so its size does not depend on the head's.
// A team of 8 neighbouring threads has kTeamRows rows of the tile, and they share out its columns.
// Needs kHeadSize, kTeamRows, kStreamed, kThreads and kResultVector; and the sizes `heads`, `head_blocks`,
// `owned_tokens` (of the whole sequence) and `streamed_tokens`.

constexpr int kTeamSize = 8;
constexpr int kTeams = kThreads / kTeamSize;
constexpr int kOwned = kTeams * kTeamRows;
constexpr int kThreadColumns = kStreamed / kTeamSize;
constexpr int kChunk = 4 * kTeamSize;
constexpr int kChunks = (kHeadSize + kChunk - 1) / kChunk;

// Leaves a thread all the registers that it can use.
constexpr int kResidentBlocks = 2;

DEVICE int team_member() { return threadIdx.x % kTeamSize; }
DEVICE int tile_row(int i) { return threadIdx.x / kTeamSize + i * kTeams; }
DEVICE int tile_column(int j) { return team_member() + j * kTeamSize; }

// All threads must call these two.
DEVICE float team_sum(float value) {
  UNROLL for (int mask = 1; mask < kTeamSize; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

DEVICE float team_max(float value) {
  UNROLL for (int mask = 1; mask < kTeamSize; mask *= 2) value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

// What a block works on.
struct Work {
  DEVICE explicit Work(const Sizes& sizes) : sizes(sizes) {
    sample = blockIdx.x;
    first_owned = take_digit(sample, sizes.head_blocks) * kOwned;
    head = take_digit(sample, sizes.heads);
  }

  DEVICE Index token(int i) const { return first_owned + tile_row(i); }

  // Whether this thread is the one that writes the row's number in a [batch, heads, tokens] tensor.
  DEVICE bool speaks_for(int i) const { return team_member() == 0 && token(i) < sizes.owned_tokens; }

  const Sizes& sizes;
  Index sample, head, first_owned;
};

// One head of one sample of an input. `Layout` points to a member of Sizes, which has its tokens and strides.
template <auto Layout, int Vector>
class Sequence {
 public:
  static constexpr int kVector = Vector;

  DEVICE Sequence(const T* data, const Work& work)
      : sizes_(work.sizes), data_(data + work.sample * layout().sample + work.head * layout().head) {}

  // Zeros past either end.
  DEVICE Fetched<T, Vector> at(Index token, int element) const {
    return fetch<Vector>(data_, offset(token, element), token < layout().tokens && element < kHeadSize);
  }

  DEVICE float scalar(Index token, int element) const { return to_float(data_[offset(token, element)]); }

 private:
  DEVICE const auto& layout() const { return sizes_.*Layout; }

  DEVICE Index offset(Index token, int element) const {
    return token * layout().token + element * (Vector > 1 ? 1 : layout().element);
  }

  const Sizes& sizes_;
  const T* data_;
};

// The dot product of one token's vectors in two sequences. All threads must call it.
template <typename Left, typename Right>
DEVICE float team_dot(const Left& left, const Right& right, Index token) {
  float sum = 0;
  for (int e = team_member(); e < kHeadSize; e += kTeamSize)
    sum = fmaf(left.scalar(token, e), right.scalar(token, e), sum);
  return team_sum(sum);
}

// The paddings put the rows that a warp touches together in different banks.
using ChunkRow = float[kChunk + 4];
struct alignas(16) Tiles {
  ChunkRow owned[kOwned];
  ChunkRow streamed[kStreamed];
  float weights[kOwned][kStreamed | 8];
};

// A chunk of Rows tokens on its way to shared memory. It is requested before the barrier that frees its place.
template <int Rows, typename Source>
class Chunk {
 public:
  DEVICE Chunk(const Source& source, Index first_token, int chunk) {
    UNROLL for (int n = 0; n < kLoads; ++n) {
      if (is_busy(n)) loaded_[n] = source.at(first_token + row(n), chunk * kChunk + column());
    }
  }

  DEVICE void store(ChunkRow* rows) const {
    UNROLL for (int n = 0; n < kLoads; ++n) {
      if (is_busy(n)) loaded_[n].spread([&](int i) { return &rows[row(n)][column() + i]; });
    }
  }

 private:
  static constexpr int kVectorsInRow = kChunk / Source::kVector;
  static constexpr int kRowsAtOnce = kThreads / kVectorsInRow;
  static constexpr int kLoads = (Rows + kRowsAtOnce - 1) / kRowsAtOnce;

  DEVICE static int row(int n) { return threadIdx.x / kVectorsInRow + n * kRowsAtOnce; }
  DEVICE static int column() { return threadIdx.x % kVectorsInRow * Source::kVector; }
  DEVICE static bool is_busy(int n) { return (n + 1) * kRowsAtOnce <= Rows || row(n) < Rows; }

  Fetched<T, Source::kVector> loaded_[kLoads] = {};
};

// A thread's entries of the tile: the dot products of owned and streamed tokens. All threads must make one together.
// Once they have, none is still reading `tiles.weights`.
struct Dots {
  template <typename Owned, typename Streamed>
  DEVICE Dots(Tiles& tiles, const Owned& owned, Index first_owned, const Streamed& streamed, Index first_streamed) {
    UNROLL_BY(1) for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Chunk<kOwned, Owned> owned_chunk(owned, first_owned, chunk);
      const Chunk<kStreamed, Streamed> streamed_chunk(streamed, first_streamed, chunk);
      __syncthreads();
      owned_chunk.store(tiles.owned);
      streamed_chunk.store(tiles.streamed);
      __syncthreads();
      UNROLL_BY(2) for (int k = 0; k < kChunk; k += 4) {
        Pack<float, 4> a[kTeamRows];
        UNROLL for (int i = 0; i < kTeamRows; ++i) a[i] = read_quad(&tiles.owned[tile_row(i)][k]);
        UNROLL for (int j = 0; j < kThreadColumns; ++j) {
          const Pack<float, 4> b = read_quad(&tiles.streamed[tile_column(j)][k]);
          UNROLL for (int i = 0; i < kTeamRows; ++i) {
            UNROLL for (int e = 0; e < 4; ++e) v[i][j] = fmaf(a[i].v[e], b.v[e], v[i][j]);
          }
        }
      }
    }
  }

  float v[kTeamRows][kThreadColumns] = {};
};

// A vector for each owned token. A thread has one quad of each chunk of its team's rows.
class Blend {
 public:
  // Adds the streamed tokens, weighted by `tiles.weights`. All threads must call it.
  template <typename Streamed>
  DEVICE void add(Tiles& tiles, const Streamed& streamed, Index first_streamed) {
    UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Chunk<kStreamed, Streamed> streamed_chunk(streamed, first_streamed, chunk);
      __syncthreads();
      streamed_chunk.store(tiles.streamed);
      __syncthreads();
      UNROLL_BY(2) for (int token = 0; token < kStreamed; token += 4) {
        Pack<float, 4> weights[kTeamRows];
        UNROLL for (int i = 0; i < kTeamRows; ++i) weights[i] = read_quad(&tiles.weights[tile_row(i)][token]);
        UNROLL for (int t = 0; t < 4; ++t) {
          const Pack<float, 4> quad = read_quad(&tiles.streamed[token + t][4 * team_member()]);
          UNROLL for (int i = 0; i < kTeamRows; ++i) {
            float* sums = &sums_[i][4 * chunk];
            UNROLL for (int e = 0; e < 4; ++e) sums[e] = fmaf(weights[i].v[t], quad.v[e], sums[e]);
          }
        }
      }
    }
  }

  DEVICE void scale_row(int i, float factor) { UNROLL for (int e = 0; e < 4 * kChunks; ++e) sums_[i][e] *= factor; }

  // `strides` is the member of Sizes that describes `result`.
  template <typename Strides>
  DEVICE void store(T* __restrict__ result, const Strides& strides, const Work& work) const {
    UNROLL for (int i = 0; i < kTeamRows; ++i) {
      const Index start = work.sample * strides.sample + work.token(i) * strides.token + work.head * strides.head;
      UNROLL for (int e = 0; e < 4 * kChunks; e += kResultVector) {
        const int element = e / 4 * kChunk + 4 * team_member() + e % 4;
        if (work.token(i) < work.sizes.owned_tokens && element < kHeadSize)
          write<kResultVector>(result + start + element, &sums_[i][e]);
      }
    }
  }

 private:
  float sums_[kTeamRows][4 * kChunks] = {};
};
