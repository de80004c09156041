// Attention's gradient on matrix instructions, in one launch in which every sum has one owner. A head's first
// `key_blocks` blocks own keys and give dk and dv, and the rest own queries and give dq. Each derives the probabilities
// and the queries' statistics for itself, so no block waits for another and there is no workspace.
//
// See attention_mma_tiles.cuh and attention_masks.cuh; also needs a layout for each of the kernel's tensors, by its
// name, and what a thread has the registers for: to keep kHeldTiles tiles of its warp's heads, and to load a stage
// while it multiplies one (kPrefetches).

static_assert(kWarpTiles == 1);

struct alignas(8) Statistics {
  float log_sum;  // In base 2.
  float mean;     // dy . y, which is the mean of dy . v under the query's probabilities.
};

// Tokens of either side: q, dy and the statistics of queries, or k and v of keys.
template <int Rows>
struct Side {
  Tile<Rows> scored;    // The two sides' dot products of these are the scores,
  Tile<Rows> weighted;  // and those of these are the probabilities' gradients.
  Statistics statistics[Rows];
};

struct Shared {
  Side<kOwned> owned;
  Side<kStreamed> stages[2];
};

struct Inputs {
  Tokens<const T> q, k, v, y, dy;
  Tokens<const float> log_sums;
  Masks masks;
};

// Each of these brings Rows tokens to a Side, as a Copy does, and calls meanwhile() while they are on their way.
template <int Rows, typename Meanwhile>
DEVICE void fill_with_keys(Side<Rows>& side, const Inputs& inputs, Index first, Meanwhile meanwhile) {
  Copy<Rows> keys, values;
  keys.start(side.scored, inputs.k, first);
  values.start(side.weighted, inputs.v, first);
  meanwhile();
  keys.finish(side.scored);
  values.finish(side.weighted);
}

template <int Rows, typename Meanwhile>
DEVICE void fill_with_queries(Side<Rows>& side, const Inputs& inputs, Index first, Meanwhile meanwhile) {
  Copy<Rows> queries;
  HeldRuns<Rows> y, dy;
  float log_sums[kTeamRows<Rows>];
  queries.start(side.scored, inputs.q, first);
  y.load(inputs.y, first);
  dy.load(inputs.dy, first);
  UNROLL for (int n = 0; n < kTeamRows<Rows>; ++n) {
    const Index query = minimum(first + team_row(n), inputs.log_sums.count - 1);
    log_sums[n] = inputs.log_sums.data[query * inputs.log_sums.stride];
  }
  meanwhile();
  queries.finish(side.scored);
  dy.store(side.weighted);
  UNROLL for (int n = 0; n < kTeamRows<Rows>; ++n) {
    float mean = 0;
    UNROLL for (int m = 0; m < kRowRuns; ++m) {
      UNROLL for (int i = 0; i < 8; ++i) mean = fmaf(y.runs[n][m][i], dy.runs[n][m][i], mean);
    }
    UNROLL for (int mask = 1; mask < kTeamSize; mask *= 2) mean += shuffle_xor(mean, mask);
    // A query past the end gives every key a probability of 0.
    const float log_sum = first + team_row(n) < inputs.log_sums.count ? log_sums[n] * kLog2OfE : infinity();
    if (has_team_row<Rows>(n) && threadIdx.x % kTeamSize == 0) side.statistics[team_row(n)] = {log_sum, mean};
  }
}

template <bool AreKeys, int Rows, typename Meanwhile>
DEVICE void fill(Side<Rows>& side, const Inputs& inputs, Index first, Meanwhile meanwhile) {
  if constexpr (AreKeys) {
    fill_with_keys(side, inputs, first, meanwhile);
  } else {
    fill_with_queries(side, inputs, first, meanwhile);
  }
}

// A warp's 16 rows of a tile, as a left operand.
class OwnedRows {
 public:
  DEVICE explicit OwnedRows(const Tile<kOwned>& tile) : tile_(tile) {
    UNROLL for (int e = 0; e < kHeldTiles; ++e) held_[e] = load(e);
  }

  // The dot products with the 16 streamed tokens from `row` on.
  DEVICE Accumulator dots(const Tile<kStreamed>& streamed, int row) const {
    Accumulator sums{};
    UNROLL for (int e = 0; e < kHeadTiles; ++e) {
      multiply_add(sums, e < kHeldTiles ? held_[e] : load(e), load_right<true>(streamed, row, e * 16));
    }
    return sums;
  }

 private:
  DEVICE LeftFragment load(int e) const { return load_left<true>(tile_, owned_row(), e * 16); }

  const Tile<kOwned>& tile_;
  LeftFragment held_[kHeadTiles] = {};
};

// Adds the 16 streamed tokens from `row` on, by their weights, to a vector for each of the warp's tokens.
DEVICE void blend(Accumulator (&sums)[kHeadTiles], const Accumulator& weights, const Tile<kStreamed>& streamed,
                  int row) {
  const LeftFragment left = as_left(weights);
  UNROLL for (int e = 0; e < kHeadTiles; ++e) multiply_add(sums[e], left, load_right<false>(streamed, e * 16, row));
}

// The gradients of a warp's tokens. Where those are keys, it works on the transpose of the scores.
template <bool OwnsKeys>
class Gradients {
 public:
  DEVICE Gradients(const Side<kOwned>& owned, const Masks& masks, Index first)
      : masks_(masks), first_(first), scored_(owned.scored), weighted_(owned.weighted) {
    UNROLL for (int n = 0; n < kLaneSums; ++n) {
      if (!OwnsKeys) statistics_[Accumulator::lane_row(n)] = owned.statistics[owned_row() + Accumulator::row(n)];
    }
  }

  // Adds the terms of the 16 streamed tokens from `row` on. Only the first `count` of those exist. The stage begins at
  // token `first`.
  DEVICE void add(const Side<kStreamed>& streamed, Index first, int row, Index count, float scale) {
    Accumulator probabilities = scored_.dots(streamed.scored, row);
    Accumulator d_scores = weighted_.dots(streamed.weighted, row);
    UNROLL for (int n = 0; n < kLaneSums; ++n) {
      const int column = Accumulator::column(n);
      const Index own = first_ + Index(owned_row() + Accumulator::row(n));
      const Index query = OwnsKeys ? first + row + column : own;
      const Index key = OwnsKeys ? own : first + row + column;
      Statistics of_query = OwnsKeys ? streamed.statistics[row + column] : statistics_[Accumulator::lane_row(n)];
      if constexpr (kIsMasked) of_query.log_sum -= masks_.added(query, key) * kLog2OfE;
      const float probability = power_of_two(fmaf(probabilities.v[n], scale * kLog2OfE, -of_query.log_sum));
      // A key past the end has a score of 0, which may be so far above the real ones that its exponential overflows.
      probabilities.v[n] = OwnsKeys || column < count ? probability : 0.0f;
      const float kept = kDrops ? masks_.kept(query, key) : 1.0f;
      if constexpr (kDrops) d_scores.v[n] *= kept;
      d_scores.v[n] = probabilities.v[n] * scale * (d_scores.v[n] - of_query.mean);
      if constexpr (kDrops) probabilities.v[n] *= kept;
    }
    if constexpr (OwnsKeys) blend(d_weighted_, probabilities, streamed.weighted, row);
    blend(d_scored_, d_scores, streamed.scored, row);
  }

  DEVICE void replace(Side<kOwned>& owned) const {
    round_into(owned.scored, owned_row(), d_scored_);
    if constexpr (OwnsKeys) round_into(owned.weighted, owned_row(), d_weighted_);
  }

 private:
  const Masks& masks_;
  Index first_;  // The block's first token.
  OwnedRows scored_;
  OwnedRows weighted_;
  Statistics statistics_[kLaneRows] = {};
  Accumulator d_scored_[kHeadTiles] = {};
  Accumulator d_weighted_[kHeadTiles] = {};
};

// Leaves the gradients of the block's tokens in `shared.owned`, each in the place of its input.
template <bool OwnsKeys>
DEVICE void differentiate(Shared& shared, const Inputs& inputs, Index first_owned, float scale) {
  const Index owned_count = OwnsKeys ? inputs.k.count : inputs.q.count;
  const Index streamed_count = OwnsKeys ? inputs.q.count : inputs.k.count;
  const Index begin = first_needed<OwnsKeys>(first_owned);
  const Index end = end_of_needed<OwnsKeys>(first_owned, kOwned, streamed_count);
  fill<!OwnsKeys>(shared.stages[0], inputs, begin, [&] { fill<OwnsKeys>(shared.owned, inputs, first_owned, [] {}); });
  land_copies();

  Gradients<OwnsKeys> gradients(shared.owned, inputs.masks, first_owned);
  const bool has_tokens = first_owned + owned_row() < owned_count;  // Otherwise the warp only helps to copy.
  int full = 0;
  UNROLL_BY(1) for (Index first = begin; first < end; first += kStreamed, full ^= 1) {
    const auto multiply = [&] {
      UNROLL for (int row = 0; row < kStreamed; row += 16) {
        const Index count = streamed_count - first - row;
        if (has_tokens && count > 0) gradients.add(shared.stages[full], first, row, count, scale);
      }
    };
    // After the last stage this brings zeros, which reads no token.
    fill<!OwnsKeys>(shared.stages[full ^ 1], inputs, first + kStreamed, [&] {
      if (kPrefetches) multiply();
    });
    if (!kPrefetches) multiply();
    land_copies();
  }
  gradients.replace(shared.owned);
  __syncthreads();
}

RESIDENT_KERNEL(kThreads, kResidentBlocks)(const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v,
                                           const T* __restrict__ y, const float* __restrict__ log_sums,
                                           const T* __restrict__ dy, T* __restrict__ dq, T* __restrict__ dk,
                                           T* __restrict__ dv, const float* __restrict__ bias,
                                           const float* __restrict__ seeds, const Sizes sizes) {
  __shared__ Shared shared;
  const Work work(sizes);
  const Inputs inputs{work.tokens(q, sizes.q),
                      work.tokens(k, sizes.k),
                      work.tokens(v, sizes.v),
                      work.tokens(y, sizes.y),
                      work.tokens(dy, sizes.dy),
                      work.tokens(log_sums, sizes.log_sums),
                      Masks(bias, seeds, sizes, work.sample, work.head)};
  if (work.block < sizes.key_blocks) {
    const Index first = work.block * kOwned;
    differentiate<true>(shared, inputs, first, sizes.scale);
    store_tokens(shared.owned.scored, work.tokens(dk, sizes.dk), first);
    store_tokens(shared.owned.weighted, work.tokens(dv, sizes.dv), first);
  } else {
    const Index first = (work.block - sizes.key_blocks) * kOwned;
    differentiate<false>(shared, inputs, first, sizes.scale);
    store_tokens(shared.owned.scored, work.tokens(dq, sizes.dq), first);
  }
}
